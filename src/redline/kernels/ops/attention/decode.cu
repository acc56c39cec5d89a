// GQA decode attention, split along the keys (as in Flash-Decoding), fused with rope and the KV
// write.
//
// One warp streams pages into a ring, and four warps compute. The query heads that share a KV head
// are the rows of their mmas. For the scores, each warp takes 16 of a page's keys. The warps then
// exchange the scores, and for the values each takes a quarter of the dimensions. They also rotate
// the token's own queries and key, and cache its key and value.
//
// The order of the sums depends only on the query's position, which fixes the splits (work.py).
// Each split is summed from zero, and the splits are merged in order. So the bits are the same
// whether one block computes all the splits, or several do and the last to finish merges them.
//
//   HEADS, KV_HEADS, HEAD_DIM, FP8_CACHE, GATED, NORM, ROTATED  see cache.cuh and rope.cuh
//   IMAGE_SLOTS  see axes.cuh
//   SHARES    blocks that divide one KV head's query heads among them; it changes no bit
//   RESIDENT  blocks that share an SM's registers; it changes no bit either
//   PICKS     if defined, a token sees only this many picked blocks of BLOCK_TOKENS, and then its
//             own block if that is unfinished. Those keys take the place of the pages, and rope.cu
//             must have cached the token's own
#include "ring.cuh"
#include "rope.cuh"
#include "work.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32;  // the computing warps, without the loading one
constexpr int PARTS = KV_HEADS * SHARES, GROUP = HEADS / PARTS;
// A tile is eight heads. Lane 4 g + t accumulates OWNED adjacent dimensions for head g of each
// tile.
constexpr int TILES = (GROUP + 7) / 8, OWNED = HEAD_DIM / 16;
constexpr int COLUMNS = OWNED / 2;  // adjacent dimensions that a lane reads of a value
// Floats in a stored split: a head's sums, its largest score and its total weight.
constexpr int PITCH = HEAD_DIM + 8;
// A stage holds a page's keys or its values, in quarters that start in different banks.
constexpr int ROW_BYTES = CHUNKS * sizeof(Cached), QUARTER_BYTES = 16 * ROW_BYTES + 32;
constexpr int STAGE_BYTES = 4 * QUARTER_BYTES;
constexpr bool HOLD_QUERIES = HEAD_DIM * RESIDENT <= 256;  // whether the queries fit in registers
typedef DecodeWork Work;
#if PICKS
constexpr int OWN_IS_CACHED = 1;  // the last key and value come from a stage, like the others
#else
constexpr int OWN_IS_CACHED = 0;
#endif

// A Piece is one lane's COLUMNS dimensions of one value.
#if HEAD_DIM >> FP8_CACHE == 256
typedef uint4 Piece;
#elif HEAD_DIM >> FP8_CACHE == 128
typedef uint2 Piece;
#elif HEAD_DIM >> FP8_CACHE == 64
typedef u32 Piece;
#else
typedef u16 Piece;
#endif

// What the four computing warps pass to each other in shared memory.
struct Exchange {
  // The token's own heads, after rope. Each group of four query chunks is transposed as 4 x 4
  // words, so that load_matrices gives lane t the dimensions of chunk t. A row is padded by one
  // chunk.
  uint4 queries[GROUP][CHUNKS + 1];
  Cached key[CHUNKS], value[CHUNKS];
  float4 scores[2][TILES][WARPS][32];  // double-buffered, by even and odd pages

  // Loads the mma's A operand for dimensions 16 k to 16 k + 15.
  DEVICE void load_queries(u32* a, int k) const {
    const int lane = threadIdx.x % 32;
    load_matrices(a, &queries[min(lane % 16, GROUP - 1)][2 * k + lane / 16]);
  }
};

// Online-softmax state: the weighted sums of values, the largest score and the total weight. Scores
// are base-2 logarithms.
struct Partial {
  float sums[OWNED], top, total;

  static DEVICE Partial none() { return {{}, -1e30f, 0.f}; }

  DEVICE void merge(const Partial& next) {
    const float both = fmaxf(top, next.top);
    const float mine = fast_exp2(top - both), theirs = fast_exp2(next.top - both);
#pragma unroll
    for (int i = 0; i < OWNED; i++) sums[i] = fmaf(sums[i], mine, next.sums[i] * theirs);
    top = both, total = fmaf(total, mine, next.total * theirs);
  }

  // The index of the float4, in a stored head, that holds this lane's sums `i` to `i + 3`.
  // Neighbouring lanes together fill whole memory sectors.
  static DEVICE int vector_index(int i) { return threadIdx.x / 32 * OWNED + i + threadIdx.x % 4; }

  DEVICE void store(float* head) const {
#pragma unroll
    for (int i = 0; i < OWNED; i += 4)
      ((float4*)head)[vector_index(i)] =
          make_float4(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
    if (vector_index(0) == 0) head[HEAD_DIM] = top, head[HEAD_DIM + 1] = total;
  }

  DEVICE void load(const float* head) {
#pragma unroll
    for (int i = 0; i < OWNED; i += 4) load_floats<4>(sums + i, head + 4 * vector_index(i));
    const uint2 tail = load_fresh((const uint2*)(head + HEAD_DIM));
    top = __uint_as_float(tail.x), total = __uint_as_float(tail.y);
  }
};

// Lanes past the group's end repeat its last head, and write nothing.
DEVICE bool has_head(int tile) { return 8 * tile + threadIdx.x % 32 / 4 < GROUP; }
DEVICE int my_head(int tile) { return min(8 * tile + (int)threadIdx.x % 32 / 4, GROUP - 1); }
DEVICE int my_dimension() { return (threadIdx.x / 32 * 4 + threadIdx.x % 4) * OWNED; }

// The key, within a page, that a warp puts in `column` of its first or second score mma. Lanes that
// read together get different quarters of the stage, both for keys and for values, which avoids
// bank conflicts.
DEVICE int key_in(int warp, int product, int column) {
  return 16 * (column / 2 ^ column % 2 * 2) + 4 * warp + column % 2 * 2 + product;
}

// The key behind the `i`th of the four scores that this lane gets from `warp`.
DEVICE int scored_key(int warp, int i) {
  return key_in(0, 0, threadIdx.x % 4 * 2 + i % 2) + 4 * warp + i / 2;
}

DEVICE int row_offset(u32 key) { return key / 16 * QUARTER_BYTES + key % 16 * ROW_BYTES; }

// row_offset(scored_key(warp, i)), in a form that needs only two address registers.
DEVICE int value_offset(int warp, int i) {
  return row_offset(scored_key(0, i % 2)) + (4 * warp + i / 2) * ROW_BYTES;
}

// Loads an item's list entry, one word per lane. If every lane loaded all of it, the compiler would
// wait for the load at once, to move it to uniform registers.
constexpr int WORK_WORDS = sizeof(Work) / 4;
DEVICE int load_entry(const Work* list, int item) {
  return load_fresh((const int*)(list + item / PARTS) + threadIdx.x % WORK_WORDS);
}

// Like for_each_item, but it loads each entry one item early.
template <typename Run>
DEVICE void for_each_item_pipelined(const Work* list, int items, int entry, Run run) {
  for (int item = blockIdx.x, round = 1; item < items; round++) {
    Work work;
#pragma unroll
    for (int i = 0; i < WORK_WORDS; i++) ((int*)&work)[i] = __shfl_sync(ALL_LANES, entry, i);
    const int part = item % PARTS;
    item = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (item < items) entry = load_entry(list, item);
#if PICKS
    // From here on, `position` counts only the keys that the token sees. Nothing with picks reads
    // `cached_before` for its own sake, so that keeps the true position.
    const int position = work.cached_before = work.position;
    work.move_back(position - max((position + 1) / BLOCK_TOKENS - PICKS, 0) * BLOCK_TOKENS);
#endif
    run(work, part);
  }
}

DEVICE void load_pages(const Work& work, int kv_head, Ring& ring, u8* stages, const Cached* keys,
                       const Cached* values, const int* pages) {
  const int lane = threadIdx.x % 32, end = work.end_of(work.end_split - 1);
  const int begin = work.first_split * work.split_tokens;
  int upcoming;
#pragma unroll 1
  for (int first = begin, i = 0; first < end; first += PAGE_TOKENS, i++) {
    if (i % 32 == 0) upcoming = pages[min(first / PAGE_TOKENS + lane, (end - 1) / PAGE_TOKENS)];
    const size_t at = cache_index(__shfl_sync(ALL_LANES, upcoming, i % 32), kv_head, 16 * lane);
    const int rows = min(PAGE_TOKENS, work.position - first), mine = min(16, rows - 16 * lane);
    if (first + rows > work.cached_before) pdl_wait();
#pragma unroll
    for (int is_value = 0; is_value < 2; is_value++, ring.advance()) {
      ring.wait_empty();
      if (lane == 0) barrier_expect(ring.full(), rows * ROW_BYTES);
      __syncwarp();
      if (mine > 0)
        copy_bulk(stages + ring.stage * STAGE_BYTES + lane * QUARTER_BYTES,
                  (is_value ? values : keys) + at, mine * ROW_BYTES, ring.full(),
                  streaming_policy());
    }
  }
}

#if PICKS
// load_pages for picked blocks. Each of the first lanes copies one block of a stage. A block's number
// is loaded two stages early and its page one stage early, so that no copy waits for either.
DEVICE void load_blocks(const Work& work, int kv_head, Ring& ring, u8* stages, const Cached* keys,
                        const Cached* values, const int* pages, const int* picks) {
  const int lane = threadIdx.x % 32, key = lane * BLOCK_TOKENS, position = work.cached_before;
  const int begin = work.first_split * work.split_tokens, end = work.end_of(work.end_split - 1);
  const int picked = min((position + 1) / BLOCK_TOKENS, PICKS);
  auto block_at = [&](int first) {
    const int index = (first + key) / BLOCK_TOKENS;
    return index < picked ? load_fresh(picks + index) : position / BLOCK_TOKENS;
  };
  pdl_wait();
  int block = block_at(begin), next_block = block_at(begin + PAGE_TOKENS);
  int page = pages[block / (PAGE_TOKENS / BLOCK_TOKENS)];
#pragma unroll 1
  for (int first = begin; first < end; first += PAGE_TOKENS) {
    const size_t at = cache_index(page, kv_head, block * BLOCK_TOKENS % PAGE_TOKENS);
    block = next_block, next_block = block_at(first + 2 * PAGE_TOKENS);
    page = pages[block / (PAGE_TOKENS / BLOCK_TOKENS)];
    const int rows = min(PAGE_TOKENS, end - first), mine = min(BLOCK_TOKENS, rows - key);
#pragma unroll
    for (int is_value = 0; is_value < 2; is_value++, ring.advance()) {
      ring.wait_empty();
      if (lane == 0) barrier_expect(ring.full(), rows * ROW_BYTES);
      __syncwarp();
      if (mine > 0)
        copy_bulk(stages + ring.stage * STAGE_BYTES + row_offset(key),
                  (is_value ? values : keys) + at, mine * ROW_BYTES, ring.full(), normal_policy());
    }
  }
}
#endif

// One warp's accumulators for the current split.
struct Split {
  float acc[COLUMNS][4] = {}, top[TILES], total[TILES] = {};

  DEVICE Split() {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) top[tile] = Partial::none().top;
  }

  // The softmax step: turns a page's scores into weights, laid out as the next mmas' A operands.
  DEVICE void weigh(u32 (*weights)[4], const float4 (*scores)[WARPS][32]) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      float s[WARPS][4], most[WARPS], sum[WARPS];
#pragma unroll
      for (int w = 0; w < WARPS; w++) {
        const float4 four = scores[tile][w][threadIdx.x % 32];
        s[w][0] = four.x, s[w][1] = four.y, s[w][2] = four.z, s[w][3] = four.w;
        most[w] = fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w));
      }
      const float mine = fmaxf(fmaxf(most[0], most[1]), fmaxf(most[2], most[3]));
      const float new_top = fmaxf(top[tile], lanes_max<1, 4>(mine));
      const float kept = fast_exp2(top[tile] - new_top);
#pragma unroll
      for (int w = 0; w < WARPS; w++) {
#pragma unroll
        for (int i = 0; i < 4; i++) s[w][i] = fast_exp2(s[w][i] - new_top);
        sum[w] = (s[w][0] + s[w][1]) + (s[w][2] + s[w][3]);
        weights[w][tile] = to_bf16x2(s[w][0], s[w][1]);
        weights[w][tile + 2] = to_bf16x2(s[w][2], s[w][3]);
      }
      top[tile] = new_top;
      total[tile] = fmaf(total[tile], kept, (sum[0] + sum[1]) + (sum[2] + sum[3]));
#pragma unroll
      for (int n = 0; n < COLUMNS; n++) acc[n][2 * tile] *= kept, acc[n][2 * tile + 1] *= kept;
    }
  }

  // Adds the weighted values. `mine` is this lane's piece of the page's first value, and mma number
  // n takes column n of each piece.
  DEVICE void add_values(const u32 (*weights)[4], const u8* mine) {
    constexpr int PIECES = 8 / COLUMNS;  // pieces in one chunk
#pragma unroll
    for (int w = 0; w < WARPS; w++) {
      u32 v[4][COLUMNS / 2];
#pragma unroll
      for (int i = 0; i < 4; i += PIECES) {
        union {
          Piece pieces[PIECES];
          Cached whole;
        } eight;
#pragma unroll
        for (int j = 0; j < PIECES; j++)
          eight.pieces[j] = *(const Piece*)(mine + value_offset(w, i + j));
        from_cached(&v[0][0] + i * COLUMNS / 2, eight.whole);
      }
#pragma unroll
      for (int n = 0; n < COLUMNS; n++) {
        const u32 halves = n % 2 ? 0x7632 : 0x5410;
        mma(acc[n], weights[w], __byte_perm(v[0][n / 2], v[1][n / 2], halves),
            __byte_perm(v[2][n / 2], v[3][n / 2], halves));
      }
    }
  }

  DEVICE Partial finish(int tile) const {
    Partial partial;
#pragma unroll
    for (int i = 0; i < OWNED; i++) partial.sums[i] = acc[i % COLUMNS][2 * tile + i / COLUMNS];
    partial.top = top[tile], partial.total = lanes_sum<1, 4>(total[tile]);
    return partial;
  }
};

// Scores this warp's 16 keys of a page. `own` is the index of the token's own key in the page, and
// may lie past its end. Returns a word for release_after that depends on every read of the stage.
DEVICE u32 score(float4 (*scores)[WARPS][32], const Exchange& shared, const u32 (*held)[4],
                 const u8* stage, int own, float scale) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float sums[2][2][4] = {};  // each mma's sum is two short chains, for latency
#pragma unroll
  for (int c = 0; c < HEAD_DIM / 32; c++) {
    u32 loaded[2][4], k[4];
    if (!HOLD_QUERIES)
      shared.load_queries(loaded[0], 2 * c), shared.load_queries(loaded[1], 2 * c + 1);
#pragma unroll
    for (int n = 0; n < 2; n++) {
      const int key = key_in(warp, n, lane / 4);
      const Cached* row =
          key < own + OWN_IS_CACHED ? (const Cached*)(stage + row_offset(key)) : shared.key;
      from_cached(k, row[4 * c + lane % 4]);
#pragma unroll
      for (int i = 0; i < 2; i++)
        mma(sums[n][i], HOLD_QUERIES ? held[2 * c + i] : loaded[i], k[2 * i], k[2 * i + 1]);
    }
  }
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    float s[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float sum = sums[i / 2][0][2 * tile + i % 2] + sums[i / 2][1][2 * tile + i % 2];
      s[i] = scored_key(warp, i) <= own ? sum * scale : minus_infinity();
    }
    scores[tile][warp][lane] = make_float4(s[0], s[1], s[2], s[3]);
  }
  return depend_on_sums<4>(sums[0][0]);
}

DEVICE void merge_stored(Partial* result, const float* stored, int splits) {
  constexpr int SPARE_REGISTERS = RESIDENT > 1 ? 80 : 180;
  constexpr int FIT = SPARE_REGISTERS / (TILES * (OWNED + 2)), AT_ONCE = FIT < 12 ? FIT : 12;
#pragma unroll 1
  for (int split = 0; split < splits; split += AT_ONCE) {
    Partial parts[AT_ONCE][TILES];
#pragma unroll
    for (int i = 0; i < AT_ONCE * TILES; i++) {
      const int row = min(split + i / TILES, splits - 1) * HEADS + my_head(i % TILES);
      parts[i / TILES][i % TILES].load(stored + row * PITCH);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE * TILES; i++)
      if (split + i / TILES < splits) result[i % TILES].merge(parts[i / TILES][i % TILES]);
  }
}

// With heads of 64, a lane has only half a chunk.
constexpr int OUT_CHUNKS = (OWNED + 7) / 8;

DEVICE void write_output(uint4* head, const Partial& result, const uint4* gates,
                         float value_scale) {
  const float factor = value_scale * fast_reciprocal(result.total);
#pragma unroll
  for (int c = 0; c < OUT_CHUNKS; c++) {
    float v[8];
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = result.sums[(8 * c + i) % OWNED] * factor;
    const uint4 chunk = apply_gate(pack_bf16x8(v), gates[c]);
    if (OWNED >= 8)
      head[my_dimension() / 8 + c] = chunk;
    else
      ((uint2*)head)[my_dimension() / 4] =
          threadIdx.x % 2 ? make_uint2(chunk.z, chunk.w) : make_uint2(chunk.x, chunk.y);
  }
}

KERNEL(THREADS + 32, RESIDENT)
decode(const u16* qkv, const float* query_norm, const float* key_norm, const float* rotations,
       float eps, float inverse_key_scale, float inverse_value_scale,
#if IMAGE_SLOTS
       const ImageEntry* images,
#endif
#if PICKS
       const int* picks,
#endif
       Cached* keys, Cached* values, const int* page_table, const Work* list, const int* count,
       float* partials, int* arrivals, uint4* out, int pages_per_row, float scale,
       float value_scale, int stage_count) {
  const Rope rope = {qkv, query_norm,        key_norm,           rotations,
                     eps, inverse_key_scale, inverse_value_scale};
  DYNAMIC_SHARED(stages);
  Exchange& shared = *(Exchange*)(stages + stage_count * STAGE_BYTES);
  Ring ring(&shared + 1, stage_count);
  pdl_release();
  // The list has at least one entry per block, so this load is safe whatever the count.
  const int first_entry = load_entry(list, blockIdx.x), entries = load_fresh(count);
  ring.init(1, WARPS);
  if (entries == 0 && blockIdx.x == 0) pdl_wait();
  if (warp_index() == WARPS)
    return for_each_item_pipelined(
        list, entries * PARTS, first_entry, [&](const Work& work, int part) {
          const int* pages = page_table + (size_t)work.row * pages_per_row;
#if PICKS
          const int* own = picks + (size_t)work.token * PICKS;
          if (!work.empty())
            load_blocks(work, part / SHARES, ring, stages, keys, values, pages, own);
#else
          if (!work.empty()) load_pages(work, part / SHARES, ring, stages, keys, values, pages);
#endif
        });

  for_each_item_pipelined(list, entries * PARTS, first_entry, [&](const Work& work, int part) {
    if (work.empty()) return pdl_wait();
    const int kv_head = part / SHARES, first_head = part * GROUP;
    const int splits = work.splits(), mine = work.end_split - work.first_split;
    float* stored = partials + ((size_t)work.first_partial * HEADS + first_head) * PITCH;
    const int page = page_table[(size_t)work.row * pages_per_row + work.position / PAGE_TOKENS];
    const int position = OWN_IS_CACHED ? work.cached_before : work.position;
#if IMAGE_SLOTS && PICKS  // with picks, prompt tokens come here too
    const Axes axes = axes_of(images, work.row, position);
    const int rope_position = axes.time;
#elif IMAGE_SLOTS
    const int rope_position = position_after_images(images, work.row, position);
#else
    const int rope_position = position;
#endif

    // All loads of the token's inputs are issued before any result is used.
    constexpr int AT_ONCE = THREADS / LANES, ROUNDS = (GROUP + 1) / AT_ONCE + 1;
    RotatedHead heads[ROUNDS];
    uint4 gates[TILES][OUT_CHUNKS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const int i = round * AT_ONCE + threadIdx.x % THREADS / LANES;
      const int head = i < GROUP ? first_head + i : HEADS + (i > GROUP) * KV_HEADS + kv_head;
      heads[round].load_constants(rope, rope_position, head, i < GROUP);
#if IMAGE_SLOTS && PICKS
      heads[round].load_image_angles(rope, axes);
#endif
    }
    pdl_wait();
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) heads[round].load(rope, work.token);
#pragma unroll
    for (int i = 0; i < TILES * OUT_CHUNKS; i++)
      gates[i / OUT_CHUNKS][i % OUT_CHUNKS] =
          load_gate(qkv, work.token, first_head + my_head(i / OUT_CHUNKS),
                    my_dimension() / 8 + i % OUT_CHUNKS);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const int i = round * AT_ONCE + threadIdx.x % THREADS / LANES;
      RotatedHead& head = heads[round];
      head.rotate(rope);
      if (i < GROUP) {
#pragma unroll
        for (int j = 0; j < 8; j++) {
          const int chunk = head.chunk(j / 4);
          const float* pair = head.v[j / 4] + j % 4 * 2;
          ((u32*)&shared.queries[i][chunk / 4 * 4 + j % 4])[chunk % 4] =
              to_bf16x2(pair[0], pair[1]);
        }
      } else if (i < GROUP + 2) {
        const size_t own = cache_index(page, kv_head, work.position % PAGE_TOKENS);
        head.store_cached(rope, head.is_value() ? shared.value : shared.key);
        if (!OWN_IS_CACHED && work.end_split == splits && part % SHARES == 0)
          head.store_cached(rope, (head.is_value() ? values : keys) + own);
      }
    }
    sync_first<THREADS>();
    // This is read now, because the next item may overwrite it once the last page's barrier is
    // passed.
    const Piece own_value = ((const Piece*)shared.value)[threadIdx.x / 4];
    u32 held[HEAD_DIM / 16][4];
#pragma unroll
    for (int k = 0; k < HOLD_QUERIES * HEAD_DIM / 16; k++) shared.load_queries(held[k], k);

    Partial result[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) result[tile] = Partial::none();
#pragma unroll 1
    for (int index = work.first_split; index < work.end_split; index++) {
      Split split;
#pragma unroll 1
      for (int first = index * work.split_tokens; first < work.end_of(index);
           first += PAGE_TOKENS) {
        const int own = work.position - first;
        auto* scores = shared.scores[(u32)first / PAGE_TOKENS % 2];
        ring.wait_full();
        const u8* page_keys = stages + ring.stage * STAGE_BYTES;
        ring.release_after(score(scores, shared, held, page_keys, own, scale * LOG2_E));
        ring.advance();
        sync_first<THREADS>();
        u32 weights[WARPS][4] = {};
        split.weigh(weights, scores);

        u8* pieces = stages + ring.stage * STAGE_BYTES + threadIdx.x / 4 * sizeof(Piece);
        ring.wait_full();
        if (own < PAGE_TOKENS) {  // overwrite later rows: they get no weight, but could hold a NaN
#pragma unroll
          for (int i = 0; i < 16; i++)
            if (scored_key(i / 4, i % 4) >= own + OWN_IS_CACHED)
              *(Piece*)(pieces + value_offset(i / 4, i % 4)) = own_value;
        }
        split.add_values(weights, pieces);
        if (own < PAGE_TOKENS) fence_async();
        ring.release_after(depend_on_sums<COLUMNS>(split.acc[0])), ring.advance();
      }
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        const Partial partial = split.finish(tile);
        if (mine == splits)
          result[tile].merge(partial);
        else if (has_head(tile))
          partial.store(stored + (index * HEADS + my_head(tile)) * PITCH);
      }
    }

    if (mine < splits) {
      sync_first<THREADS>();
      if (!arrive_last<THREADS>(arrivals + work.first_partial * PARTS + part, mine, splits)) return;
      merge_stored(result, stored, splits);
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      const size_t head = (size_t)work.token * HEADS + first_head + my_head(tile);
      if (has_head(tile)) write_output(out + head * CHUNKS, result[tile], gates[tile], value_scale);
    }
  });
}
