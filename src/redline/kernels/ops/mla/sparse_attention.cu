// Sparse attention in which all heads share each cache row, which is both key and value. It serves
// GLM-5's MLA and DeepSeek-V4's compressed attention. A token attends first to its sliding window,
// if any, and then to the picked entries. The rows are settled.
//
// A stage of 32 rows passes through three groups of four warps. The loaders gather it. Each score
// warp multiplies 16 of its rows by the queries, on half their width. Each value warp takes the
// softmax of all the scores, and adds up a quarter of the values' width.
//
//   TILES          a block takes this many times eight heads of a token. It changes no bit.
//   PIECES         whether several blocks share a token's splits, and store them for the merge
//   OWN_POSITIONS  whether `tokens` has the earlier positions at which the picks were made. The
//                  queries are then rotated by `own_positions`
#include "attention_rows.cuh"
#include "splits.cuh"

constexpr int THREADS = 3 * 128, KEYS = 32, COLUMNS = VALUES / 4;  // must match gpu.py
constexpr int PARTS = (HEADS + 8 * TILES - 1) / (8 * TILES);
// A value warp that merges the splits of 16 heads needs more than a third of the registers.
#if __CUDA_ARCH__ / 100 > 9 && __CUDA_ARCH__ / 100 != 12  // these builds cannot move any
constexpr bool MOVES_REGISTERS = false;
#else
constexpr bool MOVES_REGISTERS = TILES == 2 && !PIECES;
#endif

struct Stage {
  u8 rows[KEYS * 2 * ROW_WIDTH];
  // By tile, score warp and lane. The lane of a value warp needs just what the same lanes made.
  float4 scores[TILES][4][32];
};

// The splits from `first` to `end` of a token, for a block's heads.
struct Item {
  SeenRows seen;
  int token, first_head, first, end;

  DEVICE int head(int tile) const { return first_head + 8 * tile + threadIdx.x % 32 / 4; }
  DEVICE size_t query(int tile) const { return (size_t)token * HEADS + min(head(tile), HEADS - 1); }
  DEVICE int first_key() const { return seen.first_key(first); }
  DEVICE int end_key() const { return seen.first_key(end); }
};

struct Work {
  Tokens tokens;
  MaskedTokens masked;
  int padded_tokens, ratio, top_k, pieces;

  // Each lane looks at one of the block's items, so those of masked_attention.cu cost little.
  template <typename Run>
  DEVICE void for_each(Run run) const {
    const int shares = PIECES ? pieces : 1, count = load_fresh(tokens.count);
    for (int first = blockIdx.x; first < padded_tokens * PARTS * shares; first += 32 * gridDim.x) {
      const int own = (first + threadIdx.x % 32 * gridDim.x) / (PARTS * shares);
      const int row = load_fresh(tokens.rows + min(own, padded_tokens - 1));
      const int position = load_fresh(tokens.positions + min(own, padded_tokens - 1));
      for_each_lane(own < count && !masked.has(own, position), [&](int lane) {
        const int index = first + lane * gridDim.x;
        const int token = index / (PARTS * shares), piece = index / PARTS % shares;
        const SeenRows seen(token, __shfl_sync(ALL_LANES, row, lane),
                            __shfl_sync(ALL_LANES, position, lane), tokens, ratio, top_k);
        const Item item = {seen, token, index % PARTS * 8 * TILES, seen.first_split(piece, shares),
                           seen.first_split(piece + 1, shares)};
        if (item.first < item.end) run(item);
      });
    }
  }
};

// Rows past the last repeat it, so that a stage's stale contents are never read.
DEVICE void gather(const Item& item, const Tokens& tokens, const RowRing& window,
                   const Pool& entries, const int* picks, Ring& ring, Stage* stages) {
  const SeenRows& seen = item.seen;
  const int lane = threadIdx.x % 32, own = lane / 8 * KEYS + threadIdx.x / 32 % 4 * 8 + lane % 8;
  const int first = item.first_key(), count = divide_up(item.end_key() - first, KEYS);
  // A warp finds its rows of four stages at once, while it copies the four before them.
  auto number = [&](int index) {
    return min(first + index * KEYS + own, item.end_key() - 1) - seen.recent;
  };
  auto entry = [&](int index) { return seen.entry(picks, max(number(index), 0)); };
  auto find = [&](int index, int entry) {
    return WINDOW && number(index) < 0
               ? window.recent(tokens, seen.row, seen.window_end + number(index))
               : entries.entry(tokens, seen.row, entry);
  };
  if (WINDOW && item.end_key() <= seen.recent) picks = nullptr;
  if (picks) pdl_wait();
  const int first_entry = entry(0);
  int later_entry = entry(4);
  const u8 *address, *ahead = find(0, first_entry);
  RowCopy<KEYS> next;
  auto start = [&](int index) {
    if (index % 4 == 0) address = ahead;
    next.start(address, index % 4 * 8);
    if (index % 4 == 1 && index + 3 < count) {
      ahead = find(index + 3, later_entry), later_entry = entry(index + 7);
      // e4m3 rows pass through registers, so only one stage of them is in flight.
#pragma unroll
      for (int at = 0; at < Row::BYTES * Row::NARROW; at += 128) prefetch_line(ahead + at);
    }
  };
  start(0);
  for (int index = 1; index <= count; index++, ring.advance()) {
    const RowCopy<KEYS> copy = next;
    if (Row::NARROW && index < count) start(index);
    ring.wait_empty();
    copy.finish(stages[ring.stage].rows, ring.full());
    if (!Row::NARROW && index < count) start(index);
  }
}

// A lane reads one chunk of each slab, of a query and of a row alike. So the columns are not in
// mma()'s order, which does not matter to a sum over them.
DEVICE void score(const Item& item, const Queries& queries, const Rotations& rotations,
                  int position, Ring& ring, const Ring& scored, Stage* stages) {
  __shared__ float squares_of[2][TILES][8];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, g = lane / 4;
  const int chunk = lane % 4 * 2 + warp % 2;
  const Rotation rotation = rotations.of(chunk, 0, position);
  pdl_wait();
  uint4 q[2][SLABS] = {};
#pragma unroll
  for (int i = 0; i < TILES * SLABS; i++)
    q[i / SLABS][i % SLABS] = queries.load(item.query(i / SLABS), i % SLABS, chunk);
  float factors[2] = {1.f, 1.f};
  if constexpr (WINDOW > 0) {
    sync_first<128>();
#pragma unroll
    for (int n = 0; n < TILES; n++) {
      float squares = 0.f;
#pragma unroll
      for (int slab = 0; slab < SLABS; slab++) squares += add_squares(0.f, q[n][slab]);
      squares = lanes_sum<1, 4>(squares);
      if (warp < 2) squares_of[warp][n][g] = squares;
    }
    sync_first<128>();
#pragma unroll
    for (int n = 0; n < TILES; n++)
      factors[n] = queries.norm_factor(squares_of[0][n][g] + squares_of[1][n][g]);
  }
#pragma unroll
  for (int n = 0; n < TILES; n++)
    q[n][SLABS - 1] = scale_and_rotate(q[n][SLABS - 1], 1.f, rotation);

  const int own = swizzled<KEYS>(warp / 2 * 16 + g, chunk);
  for (int key = item.first_key(); key < item.end_key(); key += KEYS, ring.advance()) {
    Stage& stage = stages[ring.stage];
    ring.wait_full();
    float sums[2][2][4] = {};  // two chains for each eight rows
#pragma unroll
    for (int i = 0; i < 2 * SLABS; i++) {
      const uint4 b = *(const uint4*)(stage.rows + own + (i / 2 * KEYS + i % 2 * 8) * 128);
      const uint4 low = q[0][i / 2], high = q[1][i / 2];
      const u32 a[2][4] = {{low.x, high.x, low.y, high.y}, {low.z, high.z, low.w, high.w}};
      mma(sums[i % 2][0], a[0], b.x, b.y), mma(sums[i % 2][1], a[1], b.z, b.w);
    }
#pragma unroll
    for (int n = 0; n < TILES; n++) {
      float v[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        v[i] = (sums[i / 2][0][2 * n + i % 2] + sums[i / 2][1][2 * n + i % 2]) * factors[n];
      store_floats<4>((float*)&stage.scores[n][warp][lane], v);
    }
    warp_arrive(scored.barriers + 2 * ring.stage);
  }
}

// Adds a stage to a split's sums, and releases it. `keys` of its rows are real.
DEVICE void add_stage(float* sums, Softmax& softmax, const Stage& stage, u64* empty, bool is_first,
                      int keys, float scale) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  float s[KEYS / 2] = {};
#pragma unroll
  for (int i = 0; i < 2 * TILES; i++) {
    const int n = i / 2, half = i % 2;
    const float4 a = stage.scores[n][2 * half][lane], b = stage.scores[n][2 * half + 1][lane];
    float* to = s + 8 * half + 2 * n;
    to[0] = a.x + b.x, to[1] = a.y + b.y, to[4] = a.z + b.z, to[5] = a.w + b.w;
  }
  // With registers to spare, half of the 16 x 16 tiles of values are loaded during the softmax.
  constexpr int ACROSS = COLUMNS / 16, ALL = KEYS / 16 * ACROSS;
  constexpr int EARLY = MOVES_REGISTERS ? ALL / 2 : 0;
  const int own = swizzled<KEYS>(lane % 16, lane / 16) + warp * 2 * KEYS * 128;
  u32 values[ALL][4];
  auto load = [&](int i) {
    const int row = i % ACROSS / 4 * KEYS + i / ACROSS * 16;
    load_matrices_transposed(values[i], stage.rows + (own ^ i % 4 * 32) + row * 128);
    if (i == ALL - 1) warp_arrive(empty);
  };
#pragma unroll
  for (int i = 0; i < EARLY; i++) load(i);
  if (EARLY) __syncwarp();  // this keeps the loads here
  const int visible[2] = {keys - 1, keys - 1};
  softmax.weigh<KEYS, true, TILES>(s, visible, scale);
  if (!is_first && __any_sync(ALL_LANES, softmax.kept[0] != 1.f || softmax.kept[TILES - 1] != 1.f))
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++)
      if (i / 2 % 2 < TILES) sums[i] *= softmax.kept[i / 2 % 2];
  u32 weights[KEYS / 4];
#pragma unroll
  for (int i = 0; i < KEYS / 4; i++) weights[i] = to_bf16x2(s[2 * i], s[2 * i + 1]);
#pragma unroll
  for (int i = 0; i < ALL; i++) {
    if (i >= EARLY) load(i);
    const u32 *a = weights + i / ACROSS * 4, *b = values[i];
    mma(sums + i % ACROSS * 8, a, b[0], b[1]), mma(sums + i % ACROSS * 8 + 4, a, b[2], b[3]);
  }
}

DEVICE void add_values(const Item& item, const float* sinks, float scale,
                       const Rotations& rotations, Ring& ring, const Ring& scored,
                       const Stage* stages, Stored* all_stored, u16* out) {
  const int t = threadIdx.x % 4, first_column = threadIdx.x / 32 % 4 * COLUMNS;
  Merged<COLUMNS / 4> merged[TILES];
  for (int split = item.first; split < item.end; split++) {
    float sums[COLUMNS / 2] = {};
    Softmax softmax;
#pragma unroll
    for (int n = 0; n < TILES; n++)
      if (WINDOW && !split) softmax.add_sink(n, load_fresh(sinks + min(item.head(n), HEADS - 1)));
    const int keys = item.seen.first_key(split + 1) - item.seen.first_key(split);
#pragma unroll 1
    for (int left = keys; left > 0; left -= KEYS, ring.advance()) {
      barrier_wait(scored.barriers + 2 * ring.stage, ring.phase);
      add_stage(sums, softmax, stages[ring.stage], ring.empty(), left == keys, left, scale);
    }
#pragma unroll
    for (int n = 0; n < TILES; n++) {
      const float total = lanes_sum<1, 4>(softmax.total[n]);
      if (!PIECES) merged[n].add(softmax.top[n], total, sums + 2 * n);
      if (!PIECES || item.head(n) >= HEADS) continue;
      Stored& stored = all_stored[item.query(n)];
#pragma unroll
      for (int i = 0; i < COLUMNS / 8; i++)
        stored.sums[split][first_column / 2 + 4 * i + t] =
            float_pair(sums[4 * i + 2 * n], sums[4 * i + 2 * n + 1]);
      if (!first_column && !t) stored.softmax[split] = float_pair(softmax.top[n], total);
    }
  }
#pragma unroll
  for (int n = 0; n < TILES && !PIECES; n++)
    write_result<COLUMNS, 2>(out, item.query(n), item.head(n) < HEADS, first_column, merged[n].sums,
                             merged[n].total, rotations, item.seen.position);
}

KERNEL(THREADS, 1)
sparse_attention(Queries queries, const int* picks, const float* sinks, Rotations rotations,
                 Work work, RowRing window, Pool entries, Stored* stored, u16* out, int stage_count,
                 const int* own_positions) {
  DYNAMIC_SHARED(shared);
  Stage* stages = (Stage*)shared;
  Ring ring(stages + stage_count, stage_count),
      scored(ring.barriers + 2 * stage_count, stage_count);
  scored.prepare(4, 1);
  ring.init(LOADERS, 4);
  pdl_release();
  const int group = warp_index() / 4;
  if (group == 0) {
    if constexpr (MOVES_REGISTERS) shrink_registers<136>();
    work.for_each([&](const Item& item) {
      const int position =
          OWN_POSITIONS ? load_fresh(own_positions + item.token) : item.seen.position;
      score(item, queries, rotations, position, ring, scored, stages);
    });
    if (blockIdx.x == 0) pdl_wait();
  } else if (group == 1) {  // it writes only what follows from scores, and so after the PDL wait
    if constexpr (MOVES_REGISTERS) grow_registers<232>();
    work.for_each([&](const Item& item) {
      add_values(item, sinks, queries.scale * LOG2_E, rotations, ring, scored, stages, stored, out);
    });
  } else {
    if constexpr (MOVES_REGISTERS) shrink_registers<136>();
    work.for_each([&](const Item& item) {
      const int* own = picks ? picks + (size_t)item.token * work.top_k : nullptr;
      gather(item, work.tokens, window, entries, own, ring, stages);
    });
  }
}
