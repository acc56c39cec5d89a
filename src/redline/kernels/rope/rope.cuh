// Norms and rotates one head of one token. LANES adjacent threads share the head, and each holds
// eight dimensions from either half.
//
//   HEADS, KV_HEADS, HEAD_DIM
//   NORM  queries and keys have a norm
#pragma once
#include "cache.cuh"

constexpr int LANES = HEAD_DIM / 16, ALL_HEADS = HEADS + 2 * KV_HEADS;

struct Rope {
  const u16* qkv;  // [tokens, ALL_HEADS, HEAD_DIM]: queries, keys, values
  const float *query_norm, *key_norm, *rotations;
  float eps, inverse_key_scale, inverse_value_scale;
};

struct RotatedHead {
  int head;  // among ALL_HEADS
  float v[2][8];

  // Called by whole warps, and waits for the previous kernel once the constants are on their way.
  DEVICE RotatedHead(const Rope& rope, int token, int position, int head) : head(head) {
    const int chunk = threadIdx.x % LANES;
    const float* angles = rope.rotations + (size_t)position * HEAD_DIM;
    const float* norm = head < HEADS ? rope.query_norm : rope.key_norm;
    float turn[2][8], weight[2][8];
#pragma unroll
    for (int i = 0; i < 16; i += 4) {  // every head reads these, so through L1
      const int dimension = i / 8 * (HEAD_DIM / 2) + chunk * 8 + i % 8;
      *(float4*)&turn[i / 8][i % 8] = *(const float4*)(angles + dimension);
      if (NORM) *(float4*)&weight[i / 8][i % 8] = *(const float4*)(norm + dimension);
    }
    pdl_wait();
    const uint4* from =
        (const uint4*)rope.qkv + ((size_t)token * ALL_HEADS + head) * CHUNKS + chunk;
    const uint4 first = load_fresh(from), second = load_fresh(from + LANES);
    unpack_bf16x8(v[0], first), unpack_bf16x8(v[1], second);

    float squares = 0.f;
    if (NORM) {
#pragma unroll
      for (int i = 0; i < 16; i++) squares = fmaf(v[i / 8][i % 8], v[i / 8][i % 8], squares);
      squares = lanes_sum<1, LANES>(squares);
    }
    if (is_value()) return;
    const float scale = rsqrtf(fmaf(squares, 1.f / HEAD_DIM, rope.eps));
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float a = NORM ? v[0][i] * scale * weight[0][i] : v[0][i];
      const float b = NORM ? v[1][i] * scale * weight[1][i] : v[1][i];
      v[0][i] = fmaf(a, turn[0][i], -b * turn[1][i]);
      v[1][i] = fmaf(b, turn[0][i], a * turn[1][i]);
    }
  }

  DEVICE bool is_query() const { return head < HEADS; }
  DEVICE bool is_value() const { return head >= HEADS + KV_HEADS; }

  DEVICE void store_query(uint4* row) const {
#pragma unroll
    for (int half = 0; half < 2; half++)
      row[half * LANES + threadIdx.x % LANES] = pack_bf16x8(v[half]);
  }

  DEVICE void store_cached(const Rope& rope, Cached* row) const {
    const float inverse = is_value() ? rope.inverse_value_scale : rope.inverse_key_scale;
#pragma unroll
    for (int half = 0; half < 2; half++)
      row[half * LANES + threadIdx.x % LANES] = to_cached(v[half], inverse);
  }
};
