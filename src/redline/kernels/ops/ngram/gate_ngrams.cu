// Matches each stream with its n-gram key, with one block per token. It writes the row that
// `Kernels.gate_ngrams` describes.
//
//   STREAMS, HIDDEN
#include "common.cuh"

constexpr int THREADS = 256, CHUNKS = HIDDEN / 8;

KERNEL(THREADS, 1)
gate_ngrams(const uint4* queries, const uint4* projected, const float* gain, const int* count,
            float* rows, int row_width, float eps) {
  pdl_release();
  const size_t token = blockIdx.x;
  if (token >= load_fresh(count)) return token ? void() : pdl_wait();
  pdl_wait();
  const uint4* keys = projected + token * (STREAMS + 1) * CHUNKS;
  float* row = rows + token * row_width;
  float dots[STREAMS] = {}, squares[STREAMS + 1] = {};  // the last are the value's
  for (int chunk = threadIdx.x; chunk < CHUNKS; chunk += THREADS) {
#pragma unroll
    for (int s = 0; s <= STREAMS; s++) {
      float v[8], query[8], gains[8];
      unpack_bf16x8(v, load_fresh(keys + s * CHUNKS + chunk));
#pragma unroll
      for (int i = 0; i < 8; i++) squares[s] = fmaf(v[i], v[i], squares[s]);
      if (s == STREAMS) {
        store_floats<8>(row + chunk * 8, v);
        break;
      }
      unpack_bf16x8(query, load_fresh(queries + (token * STREAMS + s) * CHUNKS + chunk));
      load_floats<8>(gains, gain + s * HIDDEN + chunk * 8);
#pragma unroll
      for (int i = 0; i < 8; i++) dots[s] = fmaf(v[i] * gains[i], query[i], dots[s]);
    }
  }
  const float mean_square = block_sum<THREADS / 32>(squares[STREAMS]) * (1.f / HIDDEN);
#pragma unroll
  for (int s = 0; s < STREAMS; s++) {
    const float scale = rsqrtf(fmaf(block_sum<THREADS / 32>(squares[s]), 1.f / HIDDEN, eps));
    const float match = block_sum<THREADS / 32>(dots[s]) * scale * rsqrtf(HIDDEN);
    const float size = sqrtf(fmaxf(fabsf(match), 1e-6f));
    const float gate = fast_sigmoid(match > 0.f ? size : match < 0.f ? -size : match);
    if (threadIdx.x == 0) {
      row[HIDDEN + s] = gate;
      row[HIDDEN + STREAMS + s] = gate * rsqrtf(fmaf(gate * gate, mean_square, eps));
    }
  }
}
