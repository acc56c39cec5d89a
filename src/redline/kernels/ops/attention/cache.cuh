// What the GQA kernels share: the paged KV cache and the QKV input. The cache is
// [page, KV_HEADS, PAGE_TOKENS, HEAD_DIM], in bf16 or, with FP8_CACHE, in e4m3. If SPACED is
// defined, each page of keys is followed by that page of values.
#pragma once
#include "common.cuh"

// A chunk: eight adjacent values of the cache.
#if FP8_CACHE
typedef uint2 Cached;
#else
typedef uint4 Cached;
#endif
constexpr int CHUNKS = HEAD_DIM / 8;  // chunks in one key or value

DEVICE size_t cache_index(int page, int head, int offset) {
#if SPACED
  page *= 2;
#endif
  return (((size_t)page * KV_HEADS + head) * PAGE_TOKENS + offset) * CHUNKS;
}

// The address of a head in the QKV projection's output. Heads are numbered queries, keys, then
// values. With GATED, an output gate is stored after each query head, and has no number.
DEVICE const uint4* projected(const u16* qkv, size_t token, int head) {
  constexpr int ROW = (1 + GATED) * HEADS + 2 * KV_HEADS;
  return (const uint4*)qkv + (token * ROW + head + GATED * min(head, HEADS)) * CHUNKS;
}

DEVICE uint4 load_gate(const u16* qkv, size_t token, int head, int chunk) {
  return GATED ? load_fresh(projected(qkv, token, head) + CHUNKS + chunk) : uint4{};
}

// Multiplies two outputs, already rounded to bf16, by the sigmoids of their gates.
DEVICE u32 gate_pair(u32 outputs, u32 gates) {
  if (!GATED) return outputs;
  return to_bf16x2(low_bf16(outputs) * fast_sigmoid(low_bf16(gates)),
                   high_bf16(outputs) * fast_sigmoid(high_bf16(gates)));
}

DEVICE uint4 apply_gate(uint4 outputs, uint4 gates) {
  return make_uint4(gate_pair(outputs.x, gates.x), gate_pair(outputs.y, gates.y),
                    gate_pair(outputs.z, gates.z), gate_pair(outputs.w, gates.w));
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
