// The indexer's scores for a round of tokens: Σ weight * relu(query · key) over the heads.
//
// A work item is a few stages of one request's keys, for up to GROUP of its tokens. One warp
// streams the keys, which are settled. Each other warp takes 32 keys of a stage into registers, as
// the tensor cores' wide (A) operand, and loops over the queries in shared memory.
//
// Scores are stored as sort keys, padded with zeros to a multiple of 32. The kernel also stores
// *peaks* for topk.cu: the largest of every eight adjacent scores.
//
//   KEY_*  the keys' format; see cache_rows.cuh
//   HEADS  the indexer's heads
//   FRESH  whether the keys that this step made are not settled
//   GROUP  tokens that share the loaded keys; 1 if no two tokens belong to one request
#include "ring.cuh"
#include "cache_rows.cuh"

typedef RowFormat<KEY_WIDTH, KEY_CODED, KEY_BLOCK, KEY_SCALE_BYTES> Key;
constexpr int WARP_GROUPS = GROUP > 1 ? 2 : 1;  // groups of four warps, which alternate tokens
constexpr int WARPS = 4 * WARP_GROUPS, THREADS = WARPS * 32, TILES = (HEADS + 7) / 8;
constexpr int STAGE_KEYS = 128, STAGE_BYTES = STAGE_KEYS * Key::BYTES;
constexpr int MAX_TOKENS = 1024, MAX_ITEM_STAGES = 8;  // MAX_TOKENS is also in gpu.py
constexpr int COPY_KEYS = 16;  // this many keys are contiguous, at any ratio up to 4

// One token's queries and head weights, in shared memory.
struct Queries {
  uint4 chunks[8 * TILES][Key::CHUNKS];
  float weights[8 * TILES];

  // Odd heads swap their chunks in groups of four, so that two heads cover all memory banks.
  DEVICE uint4& chunk(int head, int index) { return chunks[head][index ^ head % 2 * 4]; }

  DEVICE void load(const uint4* queries, const float* head_weights, const Rotation& rotation) {
    constexpr int AT_ONCE = THREADS / Key::CHUNKS, PASSES = (8 * TILES + AT_ONCE - 1) / AT_ONCE;
    const int index = threadIdx.x % Key::CHUNKS, first = threadIdx.x / Key::CHUNKS;
    uint4 given[PASSES];
#pragma unroll
    for (int i = 0; i < PASSES; i++)
      given[i] = load_fresh(queries + min(first + i * AT_ONCE, HEADS - 1) * Key::CHUNKS + index);
    for (int head = threadIdx.x; head < 8 * TILES; head += THREADS)
      weights[head] = head < HEADS ? load_fresh(head_weights + head) : 0.f;
#pragma unroll
    for (int i = 0; i < PASSES; i++) {
      float v[8];
      unpack_bf16x8(v, given[i]);
      rotation.apply(v);
      if (first + i * AT_ONCE < 8 * TILES) chunk(first + i * AT_ONCE, index) = pack_bf16x8(v);
    }
  }
};

// One warp's 32 keys, in registers. `score` gives lane 4 g + t the score of key 8 t + g.
struct Keys {
  u32 operands[KEY_WIDTH / 16][2][4];
  float scale;

  DEVICE void load(const u8* keys) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < KEY_WIDTH / 8; i++) {
      const int c = i / 4, r = i % 4;
      const uint4 v = Key::unscaled(keys + (8 * r + g) * Key::BYTES, 4 * c + t);
      u32 *first = operands[2 * c][r / 2] + r % 2, *second = operands[2 * c + 1][r / 2] + r % 2;
      first[0] = v.x, first[2] = v.y, second[0] = v.z, second[2] = v.w;
    }
    scale = Key::NARROW ? Key::scale_of(keys + (8 * t + g) * Key::BYTES, 0) : 1.f;
  }

  DEVICE float score(Queries& queries) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float sums[4] = {}, mine;
#pragma unroll 4
    for (int n = 0; n < TILES; n++) {
      float dots[2][4] = {};
#pragma unroll
      for (int c = 0; c < KEY_WIDTH / 32; c++) {
        const uint4 b = queries.chunk(8 * n + g, 4 * c + t);
#pragma unroll
        for (int m = 0; m < 2; m++) mma(dots[m], operands[2 * c][m], b.x, b.y);
#pragma unroll
        for (int m = 0; m < 2; m++) mma(dots[m], operands[2 * c + 1][m], b.z, b.w);
      }
#pragma unroll
      for (int i = 0; i < 8; i++)
        sums[i / 2] = fmaf(fmaxf(dots[i / 4][i % 4], 0.f), queries.weights[8 * n + 2 * t + i % 2],
                           sums[i / 2]);
    }
#pragma unroll
    for (int r = 0; r < 4; r++) {
      const float sum = lanes_sum<1, 4>(sums[r]);
      if (r == 0 || r == t) mine = sum;
    }
    return mine * scale;
  }
};

// Consecutive tokens of one request, and a range of its keys.
struct Run {
  int first, end, row, first_key, keys;
};

DEVICE void fetch(const Run& run, const Tokens& tokens, const Pool& keys, Ring& ring, u8* stages) {
  constexpr int COPIES = STAGE_KEYS / COPY_KEYS;
  const int lane = threadIdx.x % 32, copies = divide_up(run.keys, COPY_KEYS);
  const u8* sources[2];
#pragma unroll
  for (int i = 0; i < 2; i++)
    sources[i] =
        keys.entry(tokens, run.row, run.first_key + min(32 * i + lane, copies - 1) * COPY_KEYS);
  for (int first = 0; first < copies; first += COPIES, ring.advance()) {
    const int now = min(COPIES, copies - first), own = lane - first % 32;
    ring.wait_empty();
    if (lane == 0) barrier_expect(ring.full(), now * COPY_KEYS * Key::BYTES);
    __syncwarp();
    if (own >= 0 && own < now)
      copy_bulk(stages + ring.stage * STAGE_BYTES + own * COPY_KEYS * Key::BYTES,
                first < 32 ? sources[0] : sources[1], COPY_KEYS * Key::BYTES, ring.full(),
                GROUP > 1 ? normal_policy() : streaming_policy());
  }
}

KERNEL(THREADS + 32, 1)
index_scores(const uint4* all_queries, const float* head_weights, Rotations rotations,
             Tokens tokens, Pool keys, u32* scores, u32* peaks, int first_token, int round_tokens,
             int weight_pitch, int score_pitch, int top_k, int stage_count) {
  __shared__ int row_of[MAX_TOKENS], position_of[MAX_TOKENS], all_stages, most_stages;
  DYNAMIC_SHARED(stages);
  Queries* queries = (Queries*)(stages + stage_count * STAGE_BYTES);
  Ring ring(queries + GROUP, stage_count);
  pdl_release();
  const int warp = warp_index(), count = min(round_tokens, load_fresh(tokens.count) - first_token);
  if (threadIdx.x == 0) all_stages = most_stages = 0;
  ring.init(1, WARPS);
  auto visible_to = [&](int i) {  // a token that sees at most `top_k` entries needs no scores
    const int visible = (position_of[i] + 1) / keys.ratio;
    return visible > top_k ? visible : 0;
  };
  for (int i = threadIdx.x; i < count; i += THREADS + 32) {
    const int position = load_fresh(tokens.positions + first_token + i);
    row_of[i] = load_fresh(tokens.rows + first_token + i), position_of[i] = position;
    atomicAdd(&all_stages, divide_up(visible_to(i), STAGE_KEYS));
    atomicMax(&most_stages, divide_up(visible_to(i), STAGE_KEYS));
  }
  __syncthreads();
  const int item_stages = min(MAX_ITEM_STAGES, 1 + all_stages / (GROUP * (int)gridDim.x));
  const int groups = divide_up(max(count, 0), GROUP),
            items = groups * divide_up(most_stages, item_stages);

  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const int group_end = min(count, (item % groups + 1) * GROUP);
    for (Run run = {item % groups * GROUP}; run.first < group_end; run.first = run.end) {
      run.row = row_of[run.first], run.first_key = item / groups * item_stages * STAGE_KEYS;
      int visible = 0;
      for (run.end = run.first; run.end < group_end && row_of[run.end] == run.row; run.end++)
        visible = max(visible, visible_to(run.end));
      run.keys = min(visible - run.first_key, item_stages * STAGE_KEYS);
      if (run.keys <= 0) continue;
      if (warp == WARPS) {
        // A request with one token in the step has made at most its last key.
        if (FRESH && (GROUP > 1 || run.first_key + run.keys == visible)) pdl_wait();
        fetch(run, tokens, keys, ring, stages);
        continue;
      }

      sync_first<THREADS>();
      for (int i = run.first; i < run.end; i++) {
        const Rotation rotation =
            rotations.of(threadIdx.x % Key::CHUNKS,
                         keys.ratio == 1 ? 0 : KEY_WIDTH - rotations.dims, position_of[i]);
        const size_t token = first_token + i;
        pdl_wait();
        queries[i - run.first].load(all_queries + token * HEADS * Key::CHUNKS,
                                    head_weights + token * weight_pitch, rotation);
      }
      sync_first<THREADS>();

      for (int step = 0; step * STAGE_KEYS < run.keys; step++, ring.advance()) {
        const int first_key = run.first_key + step * STAGE_KEYS + warp % 4 * 32;
        const int key = first_key + threadIdx.x % 4 * 8 + threadIdx.x % 32 / 4;
        Keys own;
        ring.wait_full();
        own.load(stages + ring.stage * STAGE_BYTES + warp % 4 * 32 * Key::BYTES);
        release_stage(ring.empty());
        for (int i = run.first + warp / 4; i < run.end; i += WARP_GROUPS) {
          const int seen = visible_to(i);
          if (first_key >= seen) continue;
          const float score = own.score(queries[i - run.first]);
          const size_t score_index = (size_t)i * score_pitch + key;
          u32 peak = scores[score_index] = key < seen ? sort_key(score) : 0;
#pragma unroll
          for (int bit = 4; bit < 32; bit *= 2)
            peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, bit));
          if (threadIdx.x % 32 < 4) peaks[score_index / 8] = peak;
        }
      }
    }
  }
  if (blockIdx.x == 0) pdl_wait();
}
