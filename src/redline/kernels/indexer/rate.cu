// The indexer's scores for a round of tokens: Σ weight * relu(query · key) over the heads.
//
// Keys are the tensor cores' wide operand, and a warp holds all of one token's heads. An item is a
// few stages of one request's keys. Up to eight of its tokens each get a warp; a lone token gets
// all eight, with 16 keys of a stage each. A score takes the same steps either way.
//
//   KEY_*  the format
//   HEADS
//   GROUP  tokens that are looked at together: 8, or 1 where no two share a request
#include "rows.cuh"

typedef RowFormat<KEY_WIDTH, KEY_CODED, KEY_BLOCK, KEY_SCALE_BYTES> Key;
constexpr int WARPS = 8, THREADS = WARPS * 32, TILES = (HEADS + 7) / 8;
constexpr int STAGE_KEYS = 16 * WARPS, STAGE_BYTES = STAGE_KEYS * Key::BYTES;
constexpr int MAX_TOKENS = 1024, MAX_ITEM_STAGES = 8;  // the first is in gpu.py too
constexpr int COPY_KEYS = 16;                          // lie together, at any ratio up to 4

struct Queries {
  uint4 operands[TILES][KEY_WIDTH / 32];
  float weights[TILES][2];

  DEVICE void load(const uint4* queries, const float* head_weights, const Rotations& rotations,
                   int first_turned, int position) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < TILES; n++) {
#pragma unroll
      for (int c = 0; c < KEY_WIDTH / 32; c++)
        operands[n][c] = load_fresh(queries + min(8 * n + g, HEADS - 1) * Key::CHUNKS + 4 * c + t);
#pragma unroll
      for (int j = 0; j < 2; j++)
        weights[n][j] =
            8 * n + 2 * t + j < HEADS ? load_fresh(head_weights + 8 * n + 2 * t + j) : 0.f;
    }
#pragma unroll
    for (int i = 0; i < TILES * KEY_WIDTH / 32; i++) {
      float v[8];
      unpack_bf16x8(v, operands[i % TILES][i / TILES]);
      rotations.turn(v, i / TILES * 4 + t, first_turned, position);
      operands[i % TILES][i / TILES] = pack_bf16x8(v);
    }
  }

  // Of 16 keys, of which the first `visible` count.
  DEVICE void score(float* to, const u8* keys, int visible) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const u8* rows[2] = {keys + g * Key::BYTES, keys + (g + 8) * Key::BYTES};
    float dots[TILES][4] = {}, sums[2] = {};
#pragma unroll
    for (int c = 0; c < KEY_WIDTH / 32; c++) {
      const uint4 upper = Key::unscaled(rows[0], 4 * c + t),
                  lower = Key::unscaled(rows[1], 4 * c + t);
      const u32 a[2][4] = {{upper.x, lower.x, upper.y, lower.y},
                           {upper.z, lower.z, upper.w, lower.w}};
#pragma unroll
      for (int n = 0; n < TILES; n++) mma(dots[n], a[0], operands[n][c].x, operands[n][c].y);
#pragma unroll
      for (int n = 0; n < TILES; n++) mma(dots[n], a[1], operands[n][c].z, operands[n][c].w);
    }
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++)
      sums[i / 2 % 2] =
          fmaf(fmaxf(dots[i / 4][i % 4], 0.f), weights[i / 4][i % 2], sums[i / 2 % 2]);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const float sum = lanes_sum<1, 4>(sums[r]) * (Key::NARROW ? Key::scale_of(rows[r], 0) : 1.f);
      if (t == 0 && g + 8 * r < visible) to[g + 8 * r] = sum;
    }
  }
};

KERNEL(THREADS, 1)
rate(const uint4* all_queries, const float* head_weights, Rotations rotations, Tokens tokens,
     Pool keys, float* scores, int first_token, int round_tokens, int weight_pitch, int score_pitch,
     int most, int stage_count) {
  __shared__ int row_of[MAX_TOKENS], visible_to[MAX_TOKENS], all_stages, most_stages;
  __shared__ const u8* sources[MAX_ITEM_STAGES * STAGE_KEYS / COPY_KEYS];
  DYNAMIC_SHARED(stages);
  u64* arrived = (u64*)(stages + stage_count * STAGE_BYTES);
  pdl_release();
  const int warp = warp_index(), count = min(round_tokens, load_fresh(tokens.count) - first_token);
  if (threadIdx.x < stage_count) barrier_init(arrived + threadIdx.x, 1);
  if (threadIdx.x == 0) all_stages = most_stages = 0;
  fence_async();
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += THREADS) {
    const int visible = (load_fresh(tokens.positions + first_token + i) + 1) / keys.ratio;
    row_of[i] = load_fresh(tokens.rows + first_token + i);
    visible_to[i] = visible > most ? visible : 0;  // with fewer, all are picked
    atomicAdd(&all_stages, divide_up(visible_to[i], STAGE_KEYS));
    atomicMax(&most_stages, divide_up(visible_to[i], STAGE_KEYS));
  }
  __syncthreads();
  const int item_stages = min(MAX_ITEM_STAGES, 1 + all_stages / (GROUP * (int)gridDim.x));
  const int groups = divide_up(max(count, 0), GROUP),
            items = groups * divide_up(most_stages, item_stages);
  pdl_wait();

  int used = 0;  // stages so far
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const int first_key = item / groups * item_stages * STAGE_KEYS;
    const int group_end = min(count, (item % groups + 1) * GROUP);
    for (int first = item % groups * GROUP, end; first < group_end; first = end) {
      int visible = 0;
      for (end = first; end < group_end && row_of[end] == row_of[first]; end++)
        visible = max(visible, visible_to[end]);
      const int length = min(visible - first_key, item_stages * STAGE_KEYS);
      if (length <= 0) continue;
      if (threadIdx.x * COPY_KEYS < length)
        sources[threadIdx.x] =
            keys.entry(tokens, row_of[first], first_key + threadIdx.x * COPY_KEYS);
      __syncthreads();
      auto fetch = [&](int step) {
        const int copies = min(STAGE_KEYS, length - step * STAGE_KEYS + COPY_KEYS - 1) / COPY_KEYS;
        const int stage = (used + step) % stage_count;
        if (warp > 0 || step * STAGE_KEYS >= length) return;
        if (threadIdx.x == 0) barrier_expect(arrived + stage, copies * COPY_KEYS * Key::BYTES);
        __syncwarp();
        if ((int)threadIdx.x < copies)
          copy_bulk(stages + stage * STAGE_BYTES + threadIdx.x * COPY_KEYS * Key::BYTES,
                    sources[step * STAGE_KEYS / COPY_KEYS + threadIdx.x], COPY_KEYS * Key::BYTES,
                    arrived + stage, normal_policy());
      };
      for (int step = 0; step < stage_count; step++) fetch(step);

      const bool alone = end - first == 1;
      const int mine = alone ? first : min(first + warp, end - 1);
      const int own_keys = alone || first + warp < end ? visible_to[mine] - first_key : 0;
      const size_t token = first_token + mine;
      Queries queries;
      queries.load(all_queries + token * HEADS * Key::CHUNKS, head_weights + token * weight_pitch,
                   rotations, keys.ratio == 1 ? 0 : KEY_WIDTH - rotations.dims,
                   load_fresh(tokens.positions + token));
      const int steps = divide_up(length, STAGE_KEYS);
      for (int step = 0; step < steps; step++) {
        const int stage = (used + step) % stage_count;
        barrier_wait(arrived + stage, (used + step) / stage_count % 2);
        for (int tile = alone ? warp : 0; tile < (alone ? warp + 1 : WARPS); tile++) {
          const int key = step * STAGE_KEYS + 16 * tile;
          if (key < own_keys)
            queries.score(scores + (size_t)mine * score_pitch + first_key + key,
                          stages + stage * STAGE_BYTES + 16 * tile * Key::BYTES, own_keys - key);
        }
        fence_async(), __syncthreads();
        fetch(step + stage_count);
      }
      used += steps;
    }
  }
}
