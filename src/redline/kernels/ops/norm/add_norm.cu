// Fused residual add and RMS norm, with one block per token. It sums the parts of a `BlockOutput`
// in order, adds them to the residual, and writes the residual's norm.
//
//   HIDDEN    a multiple of 8
//   THREADS   must depend on HIDDEN alone, since it sets the order of the sum of squares
//   NORM      0 only writes the sum of the parts, and needs no residual
//   QUANTIZES whether prompt tokens are also written to `quantized`; see activations.cuh. HIDDEN is
//             then a multiple of 256
#include "activations.cuh"
#include "block_output.cuh"

constexpr int PASSES = (HIDDEN + THREADS * 8 - 1) / (THREADS * 8);

KERNEL(THREADS, 1)
add_norm(float* residual, BlockOutput branch, const float* weight, const int* count, u16* y,
         u8* quantized, float multiplier, float eps) {
  pdl_release();
  const size_t token = blockIdx.x;
  const bool real = token < load_fresh(count);
  const int prompt_start = QUANTIZES ? load_fresh(count + 1) : 0;
  const int prompt_end = QUANTIZES ? load_fresh(count + 2) : 0;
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
    float sum[8];
    branch.sum(sum, token, column);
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
    const uint4 chunk = pack_bf16x8(v[pass]);
    *(uint4*)(y + token * HIDDEN + column) = chunk;
    if (token >= prompt_start && token < prompt_end)
      store_group<16>(quantized + token * 2 * HIDDEN, HIDDEN, column / 8, &chunk);
  }
}
