// Norms and rotates a token's index queries, with one thread block per token and one warp per head.
// If the token ends a block of tokens, it also caches that block's key. reference.py has the maths.
//
//   KEY_*         the keys' format; see cache_rows.cuh. A head has up to 256 values
//   HEADS         query heads; the token's raw key follows them
//   WARPS         with fewer warps than heads, each takes several
//   BLOCK_TOKENS  tokens per key
//   ROTATED       how many of a head's first dimensions are rotated, by halves; a multiple of 16
//   IMAGE_SLOTS   see axes.cuh
#include "axes.cuh"
#include "cache_rows.cuh"

typedef RowFormat<KEY_WIDTH, KEY_CODED, KEY_BLOCK, KEY_SCALE_BYTES> Key;
constexpr int HALF = ROTATED / 16;  // chunks

#if IMAGE_SLOTS
struct Angles {
  const float* rotations;
  Axes axes;
};
#else
typedef const float* Angles;  // a row of the table
#endif

// Each lane has one chunk, and the lanes past the head's end have zeros.
DEVICE void norm_and_rotate(float* v, const float* gain, Angles angles, float eps) {
  const int lane = threadIdx.x % 32;
  float gains[8], cos[8], sin[8], squares = 0.f;
  load_floats<8>(gains, gain + lane % Key::CHUNKS * 8);
#if IMAGE_SLOTS
  const float* row = angles.rotations + (size_t)angles.axes.time * ROTATED;
#else
  const float* row = angles;
#endif
  load_floats<8>(cos, row + lane % HALF * 8);
  load_floats<8>(sin, row + (HALF + lane % HALF) * 8);
#if IMAGE_SLOTS
  if (!angles.axes.are_equal())
    angles.axes.load_angles(cos, sin, angles.rotations, lane % HALF * 8);
#endif
#pragma unroll
  for (int i = 0; i < 8; i++) squares = fmaf(v[i], v[i], squares);
  const float scale = rsqrtf(fmaf(lanes_sum(squares), 1.f / KEY_WIDTH, eps));
#pragma unroll
  for (int i = 0; i < 8; i++) {
    v[i] = v[i] * scale * gains[i];
    const float other = __shfl_sync(ALL_LANES, v[i], lane < HALF ? lane + HALF : lane - HALF);
    if (lane < 2 * HALF) v[i] = fmaf(v[i], cos[i], (lane < HALF ? -other : other) * sin[i]);
  }
}

KERNEL(32 * WARPS, 1)
index_blocks(const float* heads, const float* query_gain, const float* key_gain,
             const float* rotations, Tokens tokens, RowRing tail, Pool keys, uint4* queries,
#if IMAGE_SLOTS
             const ImageEntry* images,
#endif
             float eps) {
  pdl_release();
  const size_t token = blockIdx.x;
  if (token >= load_fresh(tokens.count)) return token ? void() : pdl_wait();
  const int lane = threadIdx.x % 32, row = load_fresh(tokens.rows + token);
  const int end = load_fresh(tokens.positions + token) + 1, first = end - BLOCK_TOKENS;
  const bool real = lane < Key::CHUNKS;
#if IMAGE_SLOTS
  const Angles own = {rotations, axes_of(images, row, end - 1)};
  const Angles block = {rotations, axes_of(images, row, max(first, 0))};
#define ANGLES(found, position) found
#else
#define ANGLES(found, position) rotations + (size_t)(position) * ROTATED
#endif

  for (int head = warp_index(); head <= HEADS; head += WARPS) {
    float v[8] = {};
    if (head < HEADS) {
      pdl_wait();
      if (real) load_floats<8>(v, heads + (token * (HEADS + 1) + head) * KEY_WIDTH + lane * 8);
      norm_and_rotate(v, query_gain, ANGLES(own, end - 1), eps);
      if (real) queries[(token * HEADS + head) * Key::CHUNKS + lane] = pack_bf16x8(v);
    } else if (end % BLOCK_TOKENS == 0) {
      // Each of the first lanes finds one token's raw key.
      const u64 mine = (u64)tail.recent(tokens, row, first + lane % BLOCK_TOKENS);
      u8* to = keys.entry(tokens, row, first / BLOCK_TOKENS);
      pdl_wait();
      float raw[BLOCK_TOKENS][8] = {};
#pragma unroll
      for (int j = 0; j < BLOCK_TOKENS; j++) {
        const float* from = (const float*)__shfl_sync(ALL_LANES, mine, j);
        if (real) load_floats<8>(raw[j], from + lane * 8);
      }
#pragma unroll
      for (int i = 0; i < 8 * BLOCK_TOKENS; i++)
        v[i % 8] = fmaf(raw[i / 8][i % 8], 1.f / BLOCK_TOKENS, v[i % 8]);
      norm_and_rotate(v, key_gain, ANGLES(block, first), eps);
      Key::write(to, lane, v);
    }
  }
}
