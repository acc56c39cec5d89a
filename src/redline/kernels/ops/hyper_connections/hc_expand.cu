// Starts the residual streams, with one block per token: each is a copy of the token's row.
//
//   ADDS  whether the row is added to the streams instead
#include "common.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
hc_expand(const float* x, float* streams, const int* count, int hidden, int stream_count) {
  pdl_release();
  pdl_wait();
  const size_t token = blockIdx.x;
  if (token >= load_fresh(count)) return;
  for (int column = threadIdx.x * 4; column < hidden; column += THREADS * 4) {
    float row[4];
    load_floats<4>(row, x + token * hidden + column);
    for (int stream = 0; stream < stream_count; stream++) {
      float *to = streams + (token * stream_count + stream) * hidden + column, v[4];
      if (ADDS) load_floats<4>(v, to);
#pragma unroll
      for (int i = 0; i < 4; i++) v[i] = ADDS ? v[i] + row[i] : row[i];
      store_floats<4>(to, v);
    }
  }
}
