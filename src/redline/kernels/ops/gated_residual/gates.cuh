// The arithmetic around a gated residual's second GEMM. gate_streams.cu shares it with the separate
// kernels, so that both ways give the same bits.
//
//   STREAMS
#pragma once
#include "common.cuh"

// One logit of the first GEMM.
struct Logit {
  float value, sigmoid;

  // Adds up COUNT split-K slices, which are `pitch` floats apart.
  template <int COUNT>
  static DEVICE Logit of(const float* slices, int pitch) {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < COUNT; i++) sum += slices[i * pitch];
    const float value = sum * (1.f / STREAMS);
    return {value, fast_sigmoid(value)};
  }

  DEVICE float activation() const { return value * sigmoid; }
  DEVICE float write_weight() const { return 2.f * sigmoid; }
};

// Eight columns of a block's input: the mean over the streams of a value times its gate's sigmoid.
DEVICE uint4 gated_mean(const uint4* values, const uint4* gates) {
  float sums[8] = {};
#pragma unroll
  for (int s = 0; s < STREAMS; s++) {
    float v[8], gate[8];
    unpack_bf16x8(v, values[s]), unpack_bf16x8(gate, gates[s]);
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] = fmaf(v[i], fast_sigmoid(gate[i]), sums[i]);
  }
#pragma unroll
  for (int i = 0; i < 8; i++) sums[i] *= 1.f / STREAMS;
  return pack_bf16x8(sums);
}
