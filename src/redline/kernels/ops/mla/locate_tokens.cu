// Notes at each token's slot where it is in the step.
#include "common.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
locate_tokens(const int* count, const int* slots, int* slot_tokens) {
  pdl_wait();
  pdl_release();
  const int token = blockIdx.x * THREADS + threadIdx.x;
  if (token < load_fresh(count)) slot_tokens[load_fresh(slots + token)] = token;
}
