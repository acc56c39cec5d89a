// Adds a token's gated n-gram value to each stream, with the SiLU of a dilated convolution over
// earlier tokens' values. There is one block per token. The rows come from gate_ngrams.cu.
//
//   STREAMS, HIDDEN, TAPS
#include "cache_rows.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
add_ngrams(float* streams, const float* taps, Tokens tokens, RowRing ring, int dilation) {
  __shared__ const float* rows[TAPS];  // null before the request's start
  pdl_release();
  const size_t token = blockIdx.x;
  if (token >= load_fresh(tokens.count)) return token ? void() : pdl_wait();
  if (threadIdx.x < TAPS) {
    const int back = (TAPS - 1 - threadIdx.x) * dilation;
    const int position = load_fresh(tokens.positions + token) - back;
    const int request = load_fresh(tokens.rows + token);
    rows[threadIdx.x] =
        position < 0 ? nullptr : (const float*)ring.recent(tokens, request, position);
  }
  __syncthreads();
  pdl_wait();

  for (int column = threadIdx.x * 4; column < HIDDEN; column += THREADS * 4) {
    float value[4], sums[STREAMS][4] = {};
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
      if (!rows[tap]) continue;
      load_floats<4>(value, rows[tap] + column);
#pragma unroll
      for (int s = 0; s < STREAMS; s++) {
        const float factor = load_fresh(rows[tap] + HIDDEN + STREAMS + s);
        float weights[4];
        load_floats<4>(weights, taps + (tap * STREAMS + s) * HIDDEN + column);
#pragma unroll
        for (int i = 0; i < 4; i++) sums[s][i] = fmaf(weights[i], factor * value[i], sums[s][i]);
      }
    }
    // The last tap is the token itself, so `value` is now its own.
#pragma unroll
    for (int s = 0; s < STREAMS; s++) {
      const float gate = load_fresh(rows[TAPS - 1] + HIDDEN + s);
      float v[4], *at = streams + (token * STREAMS + s) * HIDDEN + column;
      load_floats<4>(v, at);
#pragma unroll
      for (int i = 0; i < 4; i++)
        v[i] += fmaf(gate, value[i], sums[s][i] * fast_sigmoid(sums[s][i]));
      store_floats<4>(at, v);
    }
  }
}
