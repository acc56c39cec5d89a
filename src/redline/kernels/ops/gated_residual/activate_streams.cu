// Adds up the split-K slices of a gated residual's first GEMM, in order, with one thread for each
// logit. A token's first RANK logits become the second GEMM's input, and the other WRITES become
// the weights with which write_streams.cu adds the block's output.
//
//   STREAMS, SLICES
#include "gates.cuh"

constexpr int THREADS = 128, LOGITS = RANK + WRITES;

KERNEL(THREADS, 1)
activate_streams(const float* logits, const int* count, u16* low, float* weights, int pitch) {
  pdl_release();
  const int index = blockIdx.x * THREADS + threadIdx.x, column = index % LOGITS;
  const size_t token = index / LOGITS;
  if (token >= load_fresh(count)) return blockIdx.x ? void() : pdl_wait();
  pdl_wait();
  float parts[SLICES];
#pragma unroll
  for (int i = 0; i < SLICES; i++)
    parts[i] = load_fresh(logits + (token * SLICES + i) * pitch + column);
  const Logit logit = Logit::of<SLICES>(parts, 1);
  if (column < RANK)
    low[token * RANK + column] = to_bf16x2(logit.activation(), 0.f);
  else
    weights[token * WRITES + column - RANK] = logit.write_weight();
}
