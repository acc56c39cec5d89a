// Gathers the rows whose logits are wanted, with one block per row.
#include "common.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
gather(const uint4* x, const int* count, const int* tokens, uint4* y, int chunks) {
  pdl_wait();
  pdl_release();
  if (blockIdx.x >= load_fresh(count)) return;
  x += (size_t)load_fresh(tokens + blockIdx.x) * chunks;
  for (int i = threadIdx.x; i < chunks; i += THREADS)
    y[(size_t)blockIdx.x * chunks + i] = load_fresh(x + i);
}
