// Norms and rotates queries and keys, and stores keys and values in the cache.
// A thread takes eight dimensions from each half of one head of one token.
//
//   HEADS, KV_HEADS, HEAD_DIM, FP8_CACHE
//   NORM  queries and keys have a norm
#include "cache.cuh"

constexpr int THREADS = 128, LANES = HEAD_DIM / 16, HALF = HEAD_DIM / 2;
constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS;

KERNEL(THREADS, 1)
rope(const u16* qkv, const float* query_norm, const float* key_norm, const float* rotations,
     const int* count, const int* positions, const int* slots, u16* queries, Cached* keys,
     Cached* values, float eps, float inverse_key_scale, float inverse_value_scale) {
  pdl_release();
  const int thread = blockIdx.x * THREADS + threadIdx.x, chunk = thread % LANES;
  const int head = thread / LANES % ALL_HEADS, token = thread / LANES / ALL_HEADS;
  const bool real = token < load_fresh(count);
  const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;

  float v[2][8] = {}, turn[2][8], weight[2][8];
  int slot = 0;
  if (real) {
    const float* angles = rotations + (size_t)load_fresh(positions + token) * HEAD_DIM;
    const float* norm = is_query ? query_norm : key_norm;
    slot = load_fresh(slots + token);
#pragma unroll
    for (int i = 0; i < 16; i++) {  // constants that every head reads, so through L1
      const int dimension = i / 8 * HALF + chunk * 8 + i % 8;
      if (i % 4) continue;
      *(float4*)&turn[i / 8][i % 8] = *(const float4*)(angles + dimension);
      if (NORM) *(float4*)&weight[i / 8][i % 8] = *(const float4*)(norm + dimension);
    }
  }
  pdl_wait();
  if (real) {
    const uint4* from = (const uint4*)qkv + ((size_t)token * ALL_HEADS + head) * CHUNKS + chunk;
    const uint4 first = load_fresh(from), second = load_fresh(from + LANES);
    unpack_bf16x8(v[0], first), unpack_bf16x8(v[1], second);
  }

  float squares = 0.f;
  if (NORM) {
#pragma unroll
    for (int i = 0; i < 16; i++) squares = fmaf(v[i / 8][i % 8], v[i / 8][i % 8], squares);
    squares = lanes_sum<1, LANES>(squares);
  }
  if (!real) return;

  if (!is_value) {
    const float scale = rsqrtf(fmaf(squares, 1.f / HEAD_DIM, eps));
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float a = NORM ? v[0][i] * scale * weight[0][i] : v[0][i];
      const float b = NORM ? v[1][i] * scale * weight[1][i] : v[1][i];
      v[0][i] = fmaf(a, turn[0][i], -b * turn[1][i]);
      v[1][i] = fmaf(b, turn[0][i], a * turn[1][i]);
    }
  }
  if (is_query) {
    uint4* to = (uint4*)queries + ((size_t)token * HEADS + head) * CHUNKS + chunk;
    to[0] = pack_bf16x8(v[0]), to[LANES] = pack_bf16x8(v[1]);
  } else {
    Cached* to = (is_value ? values : keys) + chunk +
                 cache_index(slot / PAGE_TOKENS, (head - HEADS) % KV_HEADS, slot % PAGE_TOKENS);
    const float inverse = is_value ? inverse_value_scale : inverse_key_scale;
    to[0] = to_cached(v[0], inverse), to[LANES] = to_cached(v[1], inverse);
  }
}
