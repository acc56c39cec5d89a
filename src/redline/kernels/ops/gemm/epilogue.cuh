// A GEMM's epilogue: turns a tile's fp32 sums into the 32-bit words of the output.
#pragma once
#include "common.cuh"

// The kinds of output: bf16, SwiGLU in bf16, and fp32.
enum { PLAIN, GATED, FLOAT };

// The words that one lane writes for one tile and eight tokens. A transpose leaves each lane with a
// single token. packing.py orders the weights' rows so that the lane's output columns are adjacent,
// and so that its columns of the next tile follow them.
template <int KIND>
constexpr int WORDS_OF = KIND == GATED   ? 1
                         : KIND == PLAIN ? 2
                                         : 4;

// The index, within the token's output row, of this lane's first word for `tile`.
template <int KIND>
DEVICE int first_word(int tile) {
  return (tile / 2 * 8 + threadIdx.x % 4 * 2 + tile % 2) * WORDS_OF<KIND>;
}

template <bool HAS_LIMIT>
DEVICE float silu_mul(float gate, float up, float limit) {
  if (HAS_LIMIT) gate = fminf(gate, limit), up = fmaxf(-limit, fminf(up, limit));
  return gate * fast_sigmoid(gate) * up;
}

template <int KIND, bool HAS_LIMIT = false>
DEVICE void finish_outputs(u32* out, const float* c, float limit = 0.f) {
  if constexpr (KIND == GATED) {
    out[0] = transpose_matrix(
        to_bf16x2(silu_mul<HAS_LIMIT>(c[0], c[2], limit), silu_mul<HAS_LIMIT>(c[1], c[3], limit)));
  } else {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float first = c[2 * half], second = c[2 * half + 1];
      if constexpr (KIND == PLAIN) {
        out[half] = transpose_matrix(to_bf16x2(first, second));
      } else {
        const u32 a = __float_as_uint(first), b = __float_as_uint(second);
        const u32 low = transpose_matrix(__byte_perm(a, b, 0x5410));
        const u32 high = transpose_matrix(__byte_perm(a, b, 0x7632));
        out[2 * half] = __byte_perm(low, high, 0x5410);
        out[2 * half + 1] = __byte_perm(low, high, 0x7632);
      }
    }
  }
}

template <int COUNT>
DEVICE void store_words(u32* to, const u32* v) {
  if constexpr (COUNT == 1) *to = v[0];
  if constexpr (COUNT == 2) *(uint2*)to = make_uint2(v[0], v[1]);
#pragma unroll
  for (int i = 0; i + 4 <= COUNT; i += 4)
    *(uint4*)(to + i) = make_uint4(v[i], v[i + 1], v[i + 2], v[i + 3]);
}
