// Quantizes the prompt tokens' rows of x to FP8; see activations.cuh.
//
//   THREADS
//   CHUNKS   of eight columns for each thread, whose loads are in flight together
#include "activations.cuh"

// `count` is a `Batch.count` with a range of prompt tokens. A token has `slices` rows of `k`
// columns.
KERNEL(THREADS, 1)
quantize(const uint4* x, u8* y, const int* count, int k, int slices) {
  pdl_release();
  const u32 per_row = k / 8, end = load_fresh(count + 2) * slices * per_row;
  const u32 first = load_fresh(count + 1) * slices * per_row + blockIdx.x * THREADS * CHUNKS;
  pdl_wait();
  if (first >= end) return;
  uint4 loaded[CHUNKS];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++)
    loaded[chunk] = load_fresh(x + min(first + chunk * THREADS + threadIdx.x, end - 1));
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    float v[8], largest = 0.f;
    unpack_bf16x8(v, loaded[chunk]);
#pragma unroll
    for (int j = 0; j < 8; j++) largest = fmaxf(largest, fabsf(v[j]));
    const float scale = group_scale(lanes_max<1, 16>(largest)), inverse = 1.f / scale;
    const uint2 codes = interleave_codes<1>(to_codes(v, inverse), to_codes(v + 4, inverse));
    const u32 i = first + chunk * THREADS + threadIdx.x;
    if (i >= end) continue;
    u8* row = y + (size_t)(i / per_row) * 2 * k;
    ((uint2*)row)[i % per_row] = codes;
    if (i % 16 == 0) ((float*)(row + k))[i % per_row / 16] = scale;
  }
}
