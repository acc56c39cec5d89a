// Notes at each token's slot where it is in the step.
#include "common.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
locate(const int* count, const int* slots, int* places) {
  pdl_wait();
  pdl_release();
  const int token = blockIdx.x * THREADS + threadIdx.x;
  if (token < load_fresh(count)) places[load_fresh(slots + token)] = token;
}
