// The attention of sparse_attention.cu for prompt tokens that pick much of their context, on
// Hopper. A group of 64 query rows scores all the cache rows before it, under masks of its tokens'
// picks. So neighbouring tokens read each cache row once, and fill wgmma's 64 rows.
//
// Cache rows come in tiles of 64 and entries in splits of SPLIT_TILES, both at absolute positions.
// The window's tiles start the first split. A row that a token does not see adds exactly nothing,
// and each split is summed from zero and then added to those before it. So a token's bits depend
// neither on its group, nor on which block took which split.
//
// One warp group loads. The first of the other two scores a tile, takes the softmax and adds up
// the values' second half. It hands the weights to the second, which adds up the first half.
//
//   SPLIT_TILES  it sets the order of the sums, so it is the same in every launch
//   POOL         entries for each bit of a mask
//   MASK_WORDS   in a token's mask; 0 if the layer picks nothing. See mask_picks.cu.
#include "attention_rows.cuh"
#include "wgmma.cuh"

constexpr int THREADS = 3 * 128, ROWS = 64;  // must match gpu.py
constexpr int COLUMNS = VALUES / 2, TILE_BYTES = ROWS * 2 * ROW_WIDTH, HALF_SLABS = COLUMNS / 64;

// One split, for the query rows from `begin` to `end`, which lie in one group and one request.
struct Unit {
  int begin, end, offset;           // a token's position is its index plus `offset`
  int window_tile, window_tiles;    // the first that the unit takes, and their number
  int tiles, split, is_last, slot;  // `tiles` includes the window's, and is 0 after the last unit

  DEVICE Unit made_uniform() const {
    return {uniform(begin),       uniform(end),          uniform(offset),
            uniform(window_tile), uniform(window_tiles), uniform(tiles),
            uniform(split),       uniform(is_last),      uniform(slot)};
  }

  // A row of the group. Those outside the unit stand in for its nearest.
  DEVICE int query(int row) const { return min(max(begin / ROWS * ROWS + row, begin), end - 1); }
  DEVICE bool has(int row) const { return query(row) % ROWS == row; }
  DEVICE int position(int query) const { return query / HEADS + offset; }
  DEVICE int first_key(int tile) const {
    return ROWS * (tile + (tile < window_tiles ? window_tile : split * SPLIT_TILES - window_tiles));
  }
};

struct Shared {
  u8 queries[TILE_BYTES], tiles[2][TILE_BYTES];
  uint4 weights[ROWS / 16][128];
  float kept[ROWS], top[ROWS], total[ROWS];
  Unit unit;  // it comes and goes with the queries
  int ticket;
  u64 barriers[12];
};

// A thread's positions in the rings. The two halves of a tile are released separately.
struct Rings {
  Ring queries, weights, first_half, second_half;

  DEVICE Rings(u64* barriers)
      : queries(barriers, 1),
        weights(barriers + 2, 1),
        first_half(barriers + 4, 2),
        second_half(barriers + 8, 2) {}
};

// A warp's sums over a group's splits so far. Each lane has a column. Its two rows are apart,
// because they may belong to different requests.
struct Partial {
  uint2 sums[COLUMNS / 8][2][32], softmax[2][32];  // pairs of floats; the latter `top` and `total`

  DEVICE void store(int r, const float* own, const Softmax& s) {
    const int lane = threadIdx.x % 32;
    softmax[r][lane] = float_pair(s.top[r], s.total[r]);
#pragma unroll
    for (int n = 0; n < COLUMNS / 8; n++)
      sums[n][r][lane] = float_pair(own[4 * n + 2 * r], own[4 * n + 2 * r + 1]);
  }

  DEVICE void add_to(float* own, Softmax& s) const {
    const int lane = threadIdx.x % 32;
    float theirs[2], ours[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const uint2 v = load_fresh(&softmax[r][lane]);
      s.merge(r, __uint_as_float(v.x), __uint_as_float(v.y), theirs[r], ours[r]);
    }
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i++) {
      const uint2 v = load_fresh(&sums[i / 2][i % 2][lane]);
      own[2 * i] = fmaf(own[2 * i], ours[i % 2], __uint_as_float(v.x) * theirs[i % 2]);
      own[2 * i + 1] = fmaf(own[2 * i + 1], ours[i % 2], __uint_as_float(v.y) * theirs[i % 2]);
    }
  }
};

struct Inputs {
  Queries queries;
  Rotations rotations;
  Tokens tokens;
  RowRing window;
  Pool entries;
  MaskedTokens masked;
  int ratio;  // 0 in a layer without entries

  DEVICE int visible(int position) const {
    return !WINDOW ? position + 1 : ratio ? (position + 1) / ratio : 0;
  }
};

// Rows that no token of the unit sees repeat one that some token does, since they may hold NaN.
DEVICE const u8* address_of(const Inputs& in, const Unit& unit, int row, int tile, int key) {
  const int first = unit.position(unit.begin), last = unit.position(unit.end - 1);
  tile = min(tile, unit.tiles - 1), key += unit.first_key(tile);
  if (!WINDOW || tile >= unit.window_tiles)
    return in.entries.entry(in.tokens, row, min(key, in.visible(last) - 1));
  // A request's prompt tokens are adjacent in the batch.
  const int position = min(max(key, first - WINDOW + 1), last), token = position - unit.offset;
  const int owner = load_fresh(in.tokens.rows + max(token, 0));
  const u8* kept = in.window.slot(row, position);
  return token < 0 || owner != row ? kept : in.window.fresh + (size_t)token * in.window.fresh_pitch;
}

DEVICE void load_queries(const Inputs& in, const Unit& unit, Shared& shared, const Ring& ring) {
  const int thread = threadIdx.x % LOADERS, chunk = thread % 8;
#pragma unroll 1
  for (int row = thread / 8; row < ROWS; row += LOADERS / 8) {
    const int query = unit.query(row);
    const Rotation rotation = in.rotations.of(chunk, 0, unit.position(query));
    uint4 v[SLABS];
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) v[slab] = in.queries.load(query, slab, chunk);
    float squares = 0.f;
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++) squares += add_squares(0.f, v[slab]);
    const float factor = WINDOW ? in.queries.norm_factor(lanes_sum<1, 8>(squares)) : 1.f;
#pragma unroll
    for (int slab = WINDOW ? 0 : SLABS - 1; slab < SLABS; slab++)
      v[slab] = scale_and_rotate(v[slab], factor, slab < SLABS - 1 ? Rotation{} : rotation);
    ring.wait_empty();
#pragma unroll
    for (int slab = 0; slab < SLABS; slab++)
      *(uint4*)(shared.queries + swizzled<ROWS>(row, chunk) + slab * ROWS * 128) = v[slab];
  }
}

DEVICE void post(const Unit& unit, Shared& shared, Ring& ring) {
  ring.wait_empty();
  if (threadIdx.x % LOADERS == 0) shared.unit = unit;
  fence_async(), barrier_arrive(ring.full());
  ring.advance();
}

DEVICE void load_unit(const Inputs& in, const Unit& unit, int row, bool has_queries, Shared& shared,
                      Rings& rings) {
  const int lane = threadIdx.x % 32, own = threadIdx.x / 32 % 4 * 16 + lane % 16;
  const u8* address;
  for (int tile = 0; tile < unit.tiles; tile++) {
    // A warp finds its rows of two tiles at once.
    if (tile % 2 == 0) address = address_of(in, unit, row, tile + lane / 16, own);
    RowCopy<ROWS, HALF_SLABS, SLABS> second;
    RowCopy<ROWS, 0, HALF_SLABS> first;
    auto finish = [&](const auto& rows, Ring& ring) {
      ring.wait_empty();
      rows.finish(shared.tiles[ring.stage], ring.full());
      ring.advance();
    };
    second.start(address, tile % 2 * 16);
    first.start(address, tile % 2 * 16);
    finish(second, rings.second_half);
    finish(first, rings.first_half);
    if (tile) continue;
    if (!has_queries) load_queries(in, unit, shared, rings.queries);
    post(unit, shared, rings.queries);
  }
}

// Blocks draw tickets from `counter`, which is 0 between launches. With one piece, a ticket is a
// whole group. Otherwise it is one split, and all first splits come before all second ones, so a
// block waits only for what a running block has drawn. The last groups have the most work.
DEVICE void load(const Inputs& in, int* counter, int pieces, Shared& shared, Rings& rings) {
  const int queries = load_fresh(in.masked.prompt_count) * HEADS, groups = divide_up(queries, ROWS);
  const int lane = threadIdx.x % 32;
  while (true) {
    sync_first<LOADERS>();
    if (threadIdx.x % LOADERS == 0)
      shared.ticket = atomicInc((u32*)counter, groups * pieces + gridDim.x - 1);
    sync_first<LOADERS>();
    const int ticket = shared.ticket;
    if (ticket >= groups * pieces) return post({}, shared, rings.queries);
    const int group = groups - 1 - ticket % groups, piece = ticket / groups;
    const int end = min(queries, (group + 1) * ROWS);
    for (int begin = group * ROWS; begin < end;) {
      const int token = begin / HEADS, own = min(token + lane, (end - 1) / HEADS);
      const int own_row = load_fresh(in.tokens.rows + own);
      const int own_position = load_fresh(in.tokens.positions + own);
      const int row = uniform(own_row), first = uniform(own_position);
      const bool is_masked = first < in.masked.reach;
      const bool differs = own_row != row || (own_position < in.masked.reach) != is_masked;
      const int tokens = __reduce_min_sync(ALL_LANES, differs ? lane : 32);
      Unit unit = {begin, min(end, (token + tokens) * HEADS), first - token};
      begin = unit.end;
      if (!is_masked) continue;
      if (group >= gridDim.x && threadIdx.x % LOADERS == 0)  // the next wave's queries
        prefetch_l2((WINDOW ? in.queries.queries : in.queries.absorbed) +
                        (size_t)(group - gridDim.x) * ROWS * (VALUES / 8),
                    ROWS * VALUES * 2);
      const int last = unit.position(unit.end - 1), tiles = divide_up(in.visible(last), ROWS);
      const int splits = max(1, divide_up(tiles, SPLIT_TILES));
      unit.slot = pieces > 1 ? group : blockIdx.x;
      unit.window_tile = max(first - WINDOW + 1, 0) / ROWS;
      for (unit.split = piece; unit.split < splits; unit.split += pieces) {
        unit.window_tiles = WINDOW && !unit.split ? last / ROWS + 1 - unit.window_tile : 0;
        unit.tiles = unit.window_tiles + min(tiles - unit.split * SPLIT_TILES, SPLIT_TILES);
        unit.is_last = unit.split == splits - 1;
        load_unit(in, unit, row, unit.split > piece, shared, rings);
      }
    }
  }
}

// One of this lane's two rows of the group.
DEVICE int own_row(int r) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * r; }

DEVICE void start_scores(float* s, const u8* queries, const u8* rows, int first, int end) {
  wgmma_begin();
#pragma unroll
  for (int k = 4 * first; k < 4 * end; k++) {
    const int at = k / 4 * ROWS * 8 + k % 4 * 2;
    wgmma_shared<ROWS>(s, wgmma_descriptor<ROWS>(queries) + at, wgmma_descriptor<ROWS>(rows) + at,
                       k != 4 * HALF_SLABS);
  }
  wgmma_commit();
}

DEVICE void add_values(float* sums, const float* kept, u32 (*weights)[4], const u8* values) {
  if (__any_sync(ALL_LANES, kept[0] != 1.f || kept[1] != 1.f))
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) sums[i] *= kept[i / 2 % 2];
  pin_all<COLUMNS / 2>(sums), pin_all<ROWS / 4>(weights[0]);
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < ROWS / 16; k++)
    wgmma<COLUMNS, 1>(sums, weights[k], wgmma_descriptor<ROWS>(values) + k * 128);
  wgmma_commit();
  wgmma_wait<0>();
  pin_all<COLUMNS / 2>(sums);
}

// Hides the scores of row `r` for which `is_seen(column)` is false. It takes the column less 2 t.
template <typename IsSeen>
DEVICE void hide(float* s, int r, IsSeen is_seen) {
#pragma unroll
  for (int i = 0; i < ROWS / 4; i++)
    if (!is_seen(i / 2 * 8 + i % 2)) s[i / 2 * 4 + 2 * r + i % 2] = minus_infinity();
}

// The first warp group's part of a unit.
DEVICE void attend(float* sums, Softmax& softmax, const Inputs& in, const Unit& unit,
                   const float* sinks, const u32* masks, Shared& shared, Rings& rings) {
  const int thread = threadIdx.x % 128, t = thread % 4;
  const int seen_by_all = in.visible(unit.position(unit.begin));
  int queries[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    queries[r] = unit.query(own_row(r));
    if (WINDOW && !unit.split) softmax.add_sink(r, load_fresh(sinks + queries[r] % HEADS));
  }
  for (int tile = 0; tile < unit.tiles; tile++) {
    const bool in_window = WINDOW && tile < unit.window_tiles, is_last = tile == unit.tiles - 1;
    const int first = unit.first_key(tile);
    uint2 picked[2] = {};
#pragma unroll
    for (int r = 0; r < 2 && MASK_WORDS; r++) {
      const u32* words = masks + (size_t)(queries[r] / HEADS) * MASK_WORDS;
      if (!in_window) picked[r] = load_fresh((const uint2*)words + first / (64 * POOL));
    }
    const u8* rows = shared.tiles[rings.first_half.stage];
    float s[ROWS / 2];
    rings.second_half.wait_full();
    start_scores(s, shared.queries, rows, HALF_SLABS, SLABS);
    rings.first_half.wait_full();
    start_scores(s, shared.queries, rows, 0, HALF_SLABS);
    // The other warp group's GEMM for the tile before runs beside this tile's softmax.
    barrier_arrive(rings.weights.full(), tile > 0);
    wgmma_wait<0>();
    pin_all<ROWS / 2>(s);
    if (tile) rings.weights.advance();
    if (is_last) warp_arrive(rings.queries.empty());

#pragma unroll
    for (int r = 0; r < 2; r++) {
      if (MASK_WORDS && !in_window) {
        const int shift = first / POOL % 64 + 2 * t / POOL;
        const u64 bits = ((u64)picked[r].y << 32 | picked[r].x) >> shift;
        hide(s, r, [&](int column) { return bits >> column / POOL & 1; });
      }
    }
    if (in_window || first + ROWS > seen_by_all) {
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const int position = unit.position(queries[r]);
        const int last = (in_window ? position : in.visible(position) - 1) - first - 2 * t;
        const u32 length = in_window ? WINDOW : 1u << 30;
        hide(s, r, [&](int column) { return (u32)(last - column) < length; });
      }
    }
    softmax.weigh<ROWS, false>(s, nullptr, in.queries.scale * LOG2_E);
    u32 weights[ROWS / 16][4];
#pragma unroll
    for (int i = 0; i < ROWS / 4; i++) weights[i / 4][i % 4] = to_bf16x2(s[2 * i], s[2 * i + 1]);

    rings.weights.wait_empty();
#pragma unroll
    for (int k = 0; k < ROWS / 16; k++)
      shared.weights[k][thread] =
          make_uint4(weights[k][0], weights[k][1], weights[k][2], weights[k][3]);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      shared.kept[own_row(r)] = softmax.kept[r];
      if (!is_last) continue;
      shared.top[own_row(r)] = softmax.top[r];
      shared.total[own_row(r)] = softmax.total[r] = lanes_sum<1, 4>(softmax.total[r]);
    }
    if (is_last) barrier_arrive(rings.weights.full()), rings.weights.advance();
    add_values(sums, softmax.kept, weights, rows + HALF_SLABS * ROWS * 128);
    warp_arrive(rings.second_half.empty());
    rings.first_half.advance(), rings.second_half.advance();
  }
}

// The second warp group's part.
DEVICE void follow(float* sums, Softmax& softmax, const Unit& unit, Shared& shared, Rings& rings) {
  warp_arrive(rings.queries.empty());
  for (int tile = 0; tile < unit.tiles; tile++) {
    rings.weights.wait_full();
    u32 weights[ROWS / 16][4];
#pragma unroll
    for (int k = 0; k < ROWS / 16; k++) {
      const uint4 v = shared.weights[k][threadIdx.x % 128];
      weights[k][0] = v.x, weights[k][1] = v.y, weights[k][2] = v.z, weights[k][3] = v.w;
    }
#pragma unroll
    for (int r = 0; r < 2; r++) {
      softmax.kept[r] = shared.kept[own_row(r)];
      softmax.top[r] = shared.top[own_row(r)], softmax.total[r] = shared.total[own_row(r)];
    }
    warp_arrive(rings.weights.empty());
    rings.weights.advance();
    add_values(sums, softmax.kept, weights, shared.tiles[rings.first_half.stage]);
    warp_arrive(rings.first_half.empty());
    rings.first_half.advance();
  }
}

// Adds the earlier splits, and writes the result or leaves it for the next split. `summed` counts
// the splits in `partial`, and is 0 between launches.
DEVICE void finish(float* sums, Softmax& softmax, const Unit& unit, int first_column,
                   const Rotations& rotations, Partial& partial, int* summed, u16* out) {
  const int lane = threadIdx.x % 32;
  while (unit.split && !__any_sync(ALL_LANES, !lane && add_and_publish(summed, 0) == unit.split))
    between_polls();
  __syncwarp();
  if (unit.split) partial.add_to(sums, softmax);
  if (!unit.is_last) {
#pragma unroll
    for (int r = 0; r < 2; r++)
      if (unit.has(own_row(r))) partial.store(r, sums, softmax);
    __syncwarp();
    if (!lane) add_and_publish(summed, 1);
    return;
  }
  if (!lane && unit.split) *summed = 0;
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int query = unit.query(own_row(r));
    write_result<COLUMNS, 4>(out, query, unit.has(own_row(r)), first_column, sums + 2 * r,
                             softmax.total[r], rotations, unit.position(query));
  }
}

// `counters` has the counter of tickets, and then one for each first row and warp of each slot.
KERNEL(THREADS, 1)
masked_attention(Inputs in, const float* sinks, const u32* masks, Partial* partials, int* counters,
                 u16* out, int pieces) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  Rings rings(shared.barriers);
  rings.queries.prepare(LOADERS, 8), rings.weights.prepare(128, 4);
  Ring(rings.first_half.barriers, 4).init(LOADERS, 4);
  const int warp = warp_index();
  pdl_wait();
  pdl_release();
  auto for_each_unit = [&](int first_column, auto run) {
    while (true) {
      rings.queries.wait_full();
      __syncwarp();
      const Unit unit = shared.unit.made_uniform();
      if (!unit.tiles) return;
      float sums[COLUMNS / 2] = {};
      Softmax softmax;
      run(sums, softmax, unit);
      rings.queries.advance();
      finish(sums, softmax, unit, first_column, in.rotations, partials[unit.slot * 8 + warp],
             counters + 1 + (unit.slot * ROWS + unit.begin % ROWS) * 8 + warp, out);
    }
  };
  if (warp < 4) {
    grow_registers<208>();
    for_each_unit(COLUMNS, [&](float* sums, Softmax& softmax, const Unit& unit) {
      attend(sums, softmax, in, unit, sinks, masks, shared, rings);
    });
  } else if (warp < 8) {
    grow_registers<176>();
    for_each_unit(0, [&](float* sums, Softmax& softmax, const Unit& unit) {
      follow(sums, softmax, unit, shared, rings);
    });
  } else {
    shrink_registers<120>();
    load(in, counters, pieces, shared, rings);
  }
}
