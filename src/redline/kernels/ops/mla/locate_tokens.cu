// Writes each token's index in the batch at the token's cache slot; see `Kernels.locate_tokens`.
#include "common.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
locate_tokens(const int* count, const int* slots, int* slot_tokens) {
  pdl_wait();
  pdl_release();
  const int token = blockIdx.x * THREADS + threadIdx.x;
  if (token < load_fresh(count)) slot_tokens[load_fresh(slots + token)] = token;
}
