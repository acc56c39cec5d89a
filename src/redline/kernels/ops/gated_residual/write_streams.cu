// Adds a `BlockOutput` to each residual stream, by that stream's weight, and writes each stream's
// RMS norm. A block takes OWN streams of one token, and a thread has eight columns of each. If
// there is an output to add, the streams and their weights are settled.
//
//   STREAMS
//   OWN      1 spreads a small step over more SMs; it changes no bit
//   NORM     0 only adds
#include "block_output.cuh"
#include "sectors.cuh"

constexpr int WARPS = (HIDDEN + 255) / 256, THREADS = WARPS * 32, SHARES = STREAMS / OWN;

KERNEL(THREADS, OWN > 1 && THREADS <= 320 ? 2 : 1)
write_streams(float* streams, BlockOutput branch, const float* weights, const float* gain,
              const int* count, u16* normed, float eps) {
  __shared__ float squares_of[OWN][WARPS];
  pdl_release();
  const size_t token = blockIdx.x / SHARES;
  if (token >= load_fresh(count)) return blockIdx.x ? void() : pdl_wait();
  const bool real = HIDDEN % 256 == 0 || threadIdx.x * 8 < HIDDEN;
  const int column = real ? threadIdx.x * 8 : threadIdx.x % 2 * 8, lane = threadIdx.x % 32;
  const size_t first = (size_t)blockIdx.x * OWN * HIDDEN + column;
  float v[OWN][8] = {}, gains[OWN][8], weight[OWN];
  gain += blockIdx.x % SHARES * OWN * HIDDEN + column;
  if (NORM && OWN == 1) load_interleaved(gains[0], gain);
  if (!PARTS) pdl_wait();
#pragma unroll
  for (int s = 0; s < OWN; s++) {
    if (real) load_interleaved(v[s], streams + first + s * HIDDEN);
    if (PARTS) weight[s] = load_fresh(weights + (size_t)blockIdx.x * OWN + s);
  }
  pdl_wait();

  if (PARTS) {
    float output[8] = {};
    if (real) branch.sum(output, token, column);
    swap_halves<8>(output);
#pragma unroll
    for (int s = 0; s < OWN; s++) {
#pragma unroll
      for (int i = 0; i < 8; i++) v[s][i] = fmaf(weight[s], output[i], v[s][i]);
      if (real) store_interleaved(streams + first + s * HIDDEN, v[s]);
    }
  }
  if (!NORM) return;

  // Several streams' gains are loaded only now, so that two blocks fit an SM's registers.
#pragma unroll
  for (int s = 0; OWN > 1 && s < OWN; s++) load_interleaved(gains[s], gain + s * HIDDEN);
#pragma unroll
  for (int s = 0; s < OWN; s++) {
    float squares = 0.f;
#pragma unroll
    for (int i = 0; i < 8; i++) squares = fmaf(v[s][i], v[s][i], squares);
    squares = lanes_sum(squares);
    if (lane == 0) squares_of[s][threadIdx.x / 32] = squares;
  }
  __syncthreads();
#pragma unroll
  for (int s = 0; s < OWN; s++) {
    const float squares = lanes_sum(lane < WARPS ? squares_of[s][lane] : 0.f);
    const float scale = rsqrtf(fmaf(squares, 1.f / HIDDEN, eps));
#pragma unroll
    for (int i = 0; i < 8; i++) v[s][i] = v[s][i] * scale * gains[s][i];
    uint4 packed = pack_bf16x8(v[s]);
    swap_halves<4>(&packed.x);
    if (real) *(uint4*)(normed + first + s * HIDDEN) = packed;
  }
}
