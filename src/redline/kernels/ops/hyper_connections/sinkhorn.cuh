// The coefficients with which a hyper-connection writes: one thread makes them for one token.
#pragma once
#include "common.cuh"

constexpr int STREAMS = 4, COEFFICIENTS = STREAMS + STREAMS * STREAMS;

// The factors of a square matrix's rows, or of its columns, and their reciprocals.
struct Scaling {
  float factors[STREAMS] = {1.f, 1.f, 1.f, 1.f}, divisors[STREAMS] = {1.f, 1.f, 1.f, 1.f};

  // Divides each scaled row by its sum plus `eps`, or with strides (1, STREAMS) each column.
  template <int BETWEEN, int WITHIN>
  DEVICE void update(const float* matrix, const Scaling& across, float eps) {
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
      divisors[i] *= eps;
#pragma unroll
      for (int j = 0; j < STREAMS; j++)
        divisors[i] = fmaf(matrix[i * BETWEEN + j * WITHIN], across.factors[j], divisors[i]);
      factors[i] = fast_reciprocal(divisors[i]);
    }
  }
};

// Turns logits into coefficients in place: STREAMS for the output, then the mixing matrix.
DEVICE void make_coefficients(float* coefficients, int rounds, float eps) {
  float* matrix = coefficients + STREAMS;
#pragma unroll
  for (int i = 0; i < STREAMS; i++) {
    float* v = matrix + i * STREAMS;
    const float top = fmaxf(fmaxf(v[0], v[1]), fmaxf(v[2], v[3]));
#pragma unroll
    for (int j = 0; j < STREAMS; j++) v[j] = fast_exp2((v[j] - top) * LOG2_E);
    const float factor = fast_reciprocal((v[0] + v[1]) + (v[2] + v[3]));
#pragma unroll
    for (int j = 0; j < STREAMS; j++) v[j] = v[j] * factor + eps;
    coefficients[i] = 2.f * fast_sigmoid(coefficients[i]);
  }
  // The iterations change only a factor for each row and each column.
  Scaling rows, columns;
  columns.update<1, STREAMS>(matrix, rows, eps);
#pragma unroll 1
  for (int round = 1; round < rounds; round++)
    rows.update<STREAMS, 1>(matrix, columns, eps), columns.update<1, STREAMS>(matrix, rows, eps);
#pragma unroll
  for (int i = 0; i < STREAMS * STREAMS; i++)
    matrix[i] = matrix[i] * rows.factors[i / STREAMS] * columns.factors[i % STREAMS];
}
