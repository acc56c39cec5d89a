// Quantizes the prompt tokens' rows of x to FP8; see activations.cuh.
//
//   THREADS
//   CHUNKS   of eight columns for each thread, whose loads are in flight together
#include "activations.cuh"

// `count` is a `Batch.count` with a range of prompt tokens, and a row has `k` columns.
KERNEL(THREADS, 1)
quantize(const uint4* x, u8* y, const int* count, int k) {
  pdl_release();
  const u32 per_row = k / 8, end = load_fresh(count + 2) * per_row;
  const u32 first = load_fresh(count + 1) * per_row + blockIdx.x * THREADS * CHUNKS;
  pdl_wait();
  if (first >= end) return;
  uint4 loaded[CHUNKS];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++)
    loaded[chunk] = load_fresh(x + min(first + chunk * THREADS + threadIdx.x, end - 1));
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    const u32 i = first + chunk * THREADS + threadIdx.x;
    u8* row = i < end ? y + (size_t)(i / per_row) * 2 * k : nullptr;
    store_group<16>(row, k, i % per_row, loaded + chunk);
  }
}
