// One block per token: sums a branch's rows in order, adds them to the residual, and norms it.
//
//   HIDDEN    a multiple of 8
//   THREADS   fixed by HIDDEN, since it sets the order of the sum of squares
//   PARTS     rows of the branch per token; 0 without a branch
//   WEIGHTED  the rows have weights
//   SHARED    above 0: one more row follows, weighted by the sigmoid of a logit in this many slices
//   NORM      0 writes the branch's sum instead, and needs no residual
#include "common.cuh"

constexpr int PASSES = (HIDDEN + THREADS * 8 - 1) / (THREADS * 8);

KERNEL(THREADS, 1)
add_norm(float* residual, const u16* values, const float* part_weights, const u16* shared_values,
         const float* shared_logits, const float* weight, const int* count, u16* y,
         int logits_pitch, float multiplier, float eps) {
  pdl_release();
  const size_t token = blockIdx.x;
  const bool real = token < load_fresh(count);
  float v[PASSES][8], w[PASSES][8];
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int column = (pass * THREADS + threadIdx.x) * 8;
    if (NORM && column < HIDDEN) load_floats<8>(w[pass], weight + column);
  }
  pdl_wait();
  if (!real) return;

  float squares = 0.f;
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int column = (pass * THREADS + threadIdx.x) * 8;
    if (column >= HIDDEN) break;
    if (NORM) load_floats<8>(v[pass], residual + token * HIDDEN + column);
#if PARTS
    uint4 parts[PARTS + (SHARED > 0)];
    float shares[PARTS + (SHARED > 0)], sum[8] = {};
#pragma unroll
    for (int j = 0; j < PARTS; j++) {
      parts[j] = load_fresh((const uint4*)(values + (token * PARTS + j) * HIDDEN + column));
      shares[j] = WEIGHTED ? load_fresh(part_weights + token * PARTS + j) : 1.f;
    }
#if SHARED
    parts[PARTS] = load_fresh((const uint4*)(shared_values + token * HIDDEN + column));
    float logit = 0.f;
#pragma unroll
    for (int j = 0; j < SHARED; j++)
      logit += load_fresh(shared_logits + (token * SHARED + j) * logits_pitch);
    shares[PARTS] = fast_sigmoid(logit);
#endif
#pragma unroll
    for (int j = 0; j < PARTS + (SHARED > 0); j++) {
      float part[8];
      unpack_bf16x8(part, parts[j]);
#pragma unroll
      for (int i = 0; i < 8; i++)  // a row without weight may never have been written
        if (shares[j] != 0.f) sum[i] = fmaf(shares[j], part[i], sum[i]);
    }
    if (!NORM) {
      *(uint4*)(y + token * HIDDEN + column) = pack_bf16x8(sum);
      continue;
    }
#pragma unroll
    for (int i = 0; i < 8; i++) v[pass][i] = fmaf(multiplier, sum[i], v[pass][i]);
    store_floats<8>(residual + token * HIDDEN + column, v[pass]);
#endif
#pragma unroll
    for (int i = 0; i < 8; i++) squares = fmaf(v[pass][i], v[pass][i], squares);
  }

  if (!NORM) return;
  const float scale = rsqrtf(fmaf(block_sum<THREADS / 32>(squares), 1.f / HIDDEN, eps));
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int column = (pass * THREADS + threadIdx.x) * 8;
    if (column >= HIDDEN) break;
#pragma unroll
    for (int i = 0; i < 8; i++) v[pass][i] = v[pass][i] * scale * w[pass][i];
    *(uint4*)(y + token * HIDDEN + column) = pack_bf16x8(v[pass]);
  }
}
