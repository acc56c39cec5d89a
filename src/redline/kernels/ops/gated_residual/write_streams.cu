// Adds a `BlockOutput` to each residual stream, by that stream's weight, and writes each stream's
// RMS norm. There is one block per token, and a thread has eight columns of every stream.
//
//   STREAMS
//   NORM     0 only adds
#include "block_output.cuh"

constexpr int WARPS = (HIDDEN + 255) / 256, THREADS = WARPS * 32;

KERNEL(THREADS, 1)
write_streams(float* streams, BlockOutput branch, const float* weights, const float* gain,
              const int* count, u16* normed, float eps) {
  __shared__ float squares_of[STREAMS][WARPS];
  pdl_release();
  const size_t token = blockIdx.x;
  if (token >= load_fresh(count)) return token ? void() : pdl_wait();
  const bool real = threadIdx.x * 8 < HIDDEN;
  const int column = real ? threadIdx.x * 8 : 0, lane = threadIdx.x % 32;
  const size_t first = token * STREAMS * HIDDEN + column;
  float v[STREAMS][8] = {}, gains[STREAMS][8];
#pragma unroll
  for (int s = 0; s < NORM * STREAMS; s++) load_floats<8>(gains[s], gain + s * HIDDEN + column);
  pdl_wait();

  if (real) {
#pragma unroll
    for (int s = 0; s < STREAMS; s++) load_floats<8>(v[s], streams + first + s * HIDDEN);
    if constexpr (PARTS > 0) {
      float weight[STREAMS], output[8];
#pragma unroll
      for (int s = 0; s < STREAMS; s++) weight[s] = load_fresh(weights + token * STREAMS + s);
      branch.sum(output, token, column);
#pragma unroll
      for (int s = 0; s < STREAMS; s++) {
#pragma unroll
        for (int i = 0; i < 8; i++) v[s][i] = fmaf(weight[s], output[i], v[s][i]);
        store_floats<8>(streams + first + s * HIDDEN, v[s]);
      }
    }
  }
  if (!NORM) return;

#pragma unroll
  for (int s = 0; s < STREAMS; s++) {
    float squares = 0.f;
#pragma unroll
    for (int i = 0; i < 8; i++) squares = fmaf(v[s][i], v[s][i], squares);
    squares = lanes_sum(squares);
    if (lane == 0) squares_of[s][threadIdx.x / 32] = squares;
  }
  __syncthreads();
#pragma unroll
  for (int s = 0; s < STREAMS; s++) {
    const float squares = lanes_sum(lane < WARPS ? squares_of[s][lane] : 0.f);
    const float scale = rsqrtf(fmaf(squares, 1.f / HIDDEN, eps));
#pragma unroll
    for (int i = 0; i < 8; i++) v[s][i] = v[s][i] * scale * gains[s][i];
    if (real) *(uint4*)(normed + first + s * HIDDEN) = pack_bf16x8(v[s]);
  }
}
