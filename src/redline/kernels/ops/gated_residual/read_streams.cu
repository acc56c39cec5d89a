// A block's input: the mean over the normed streams of each value times the sigmoid of its gate. A
// thread has eight columns of one token. The normed streams are settled.
//
//   STREAMS, HIDDEN
#include "gates.cuh"

constexpr int THREADS = 128, CHUNKS = HIDDEN / 8;

KERNEL(THREADS, 1)
read_streams(const uint4* normed, const uint4* gates, const int* count, uint4* out) {
  pdl_release();
  const int index = blockIdx.x * THREADS + threadIdx.x, token = index / CHUNKS;
  if (token >= load_fresh(count)) return blockIdx.x ? void() : pdl_wait();
  const size_t first = (size_t)token * STREAMS * CHUNKS + index % CHUNKS;
  uint4 values[STREAMS], logits[STREAMS];
#pragma unroll
  for (int s = 0; s < STREAMS; s++) values[s] = load_fresh(normed + first + s * CHUNKS);
  pdl_wait();
#pragma unroll
  for (int s = 0; s < STREAMS; s++) logits[s] = load_fresh(gates + first + s * CHUNKS);
  out[index] = gated_mean(values, logits);
}
