// The paged cache: [page, KV_HEADS, PAGE_TOKENS, HEAD_DIM], in bf16 or, with FP8_CACHE, in e4m3.
#pragma once
#include "common.cuh"

// Eight adjacent values.
#if FP8_CACHE
typedef uint2 Cached;
#else
typedef uint4 Cached;
#endif
constexpr int CHUNKS = HEAD_DIM / 8;  // per key or value

DEVICE size_t cache_index(int page, int head, int offset) {
  return (((size_t)page * KV_HEADS + head) * PAGE_TOKENS + offset) * CHUNKS;
}

DEVICE Cached to_cached(const float* v, float inverse_scale) {
#if FP8_CACHE
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; i++)
    pairs[i] = to_e4m3x2(v[2 * i] * inverse_scale, v[2 * i + 1] * inverse_scale);
  return make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
#else
  return pack_bf16x8(v);
#endif
}

// To four pairs of bf16, exactly. The cache's scale is left to the caller.
DEVICE void from_cached(u32* pairs, Cached v) {
#if FP8_CACHE
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 spread = __byte_perm(i < 2 ? v.x : v.y, 0, i % 2 ? 0x3424 : 0x1404);
    pairs[i] = mul_bf16x2((spread & 0x80008000) | (spread >> 4 & 0x07f007f0), 0x7b807b80);  // 2^120
  }
#else
  pairs[0] = v.x, pairs[1] = v.y, pairs[2] = v.z, pairs[3] = v.w;
#endif
}

// Calls `run` with this block's entries of a work list, and a key head. The list is sorted by
// falling cost, and the blocks go through it back and forth to even that out.
template <typename Work, typename Run>
DEVICE void walk(const Work* list, int entries, Run run) {
  const int items = entries * KV_HEADS;
  for (int first = 0, round = 0; first < items; first += gridDim.x, round++) {
    const int item = first + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (item < items) run(list[item / KV_HEADS], item % KV_HEADS);
  }
}
