// The coefficients with which a hyper-connection writes: one thread makes them for one token.
#pragma once
#include "common.cuh"

constexpr int STREAMS = 4, COEFFICIENTS = STREAMS + STREAMS * STREAMS;

// Scales the rows of a square matrix to sum to one, or with strides (1, STREAMS) its columns.
template <int BETWEEN, int WITHIN>
DEVICE void normalize(float* matrix, float eps) {
#pragma unroll
  for (int i = 0; i < STREAMS; i++) {
    float* v = matrix + i * BETWEEN;
    const float factor =
        fast_reciprocal((v[0] + v[WITHIN]) + (v[2 * WITHIN] + v[3 * WITHIN] + eps));
#pragma unroll
    for (int j = 0; j < STREAMS; j++) v[j * WITHIN] *= factor;
  }
}

// Turns logits into coefficients in place: STREAMS for the output, then the mixing matrix.
DEVICE void make_coefficients(float* coefficients, int rounds, float eps) {
  float* matrix = coefficients + STREAMS;
#pragma unroll
  for (int i = 0; i < STREAMS; i++) {
    float* v = matrix + i * STREAMS;
    const float top = fmaxf(fmaxf(v[0], v[1]), fmaxf(v[2], v[3]));
#pragma unroll
    for (int j = 0; j < STREAMS; j++) v[j] = fast_exp2((v[j] - top) * LOG2_E);
    coefficients[i] = 2.f * fast_sigmoid(coefficients[i]);
  }
  normalize<STREAMS, 1>(matrix, 0.f);
#pragma unroll
  for (int i = 0; i < STREAMS * STREAMS; i++) matrix[i] += eps;
  normalize<1, STREAMS>(matrix, eps);
#pragma unroll 1
  for (int round = 1; round < rounds; round++)
    normalize<STREAMS, 1>(matrix, eps), normalize<1, STREAMS>(matrix, eps);
}
