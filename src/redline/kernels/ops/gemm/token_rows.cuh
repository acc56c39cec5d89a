// The epilogue of a warp whose 16 tokens are the tensor cores' A operand, unlike in epilogue.cuh.
// Lane 4 g + t has the sums of tokens g and g + 8, which are its first and second, and packing.py's
// order makes its outputs of a pair of tiles adjacent. A tile has eight sums in each lane.
#pragma once
#include "epilogue.cuh"

// The output bytes that a pair of tiles gives one token.
constexpr int PAIR_BYTES = 32 * WORDS_OF<OUTPUT>;

// One token's outputs of a tile, in the order of their columns: two if gated, and otherwise four.
DEVICE void finish_tile(float* out, const float* sums, int tile, int second, float limit) {
  const float *top = sums + 8 * tile + 2 * second, *bottom = top + 4;
#pragma unroll
  for (int i = 0; i < 2; i++)
    if constexpr (OUTPUT == GATED)
      out[i] = silu_mul<LIMITED>(top[i], bottom[i], limit);
    else
      out[i] = top[i], out[2 + i] = bottom[i];
}

// Writes the outputs of PAIRS pairs of tiles from `first_tile` on, as far as there are `tiles`.
// `rows` are the two tokens' rows of y, or null for a token that does not exist.
template <int PAIRS>
DEVICE void write_rows(u8* const* rows, const float* sums, int first_tile, int tiles, float limit) {
  constexpr int OUTPUTS = OUTPUT == GATED ? 2 : 4, WORDS = 2 * WORDS_OF<OUTPUT>;
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++)
#pragma unroll
    for (int second = 0; second < 2; second++) {
      float v[2 * OUTPUTS];
      finish_tile(v, sums, 2 * pair, second, limit);
      finish_tile(v + OUTPUTS, sums, 2 * pair + 1, second, limit);
      u32 words[WORDS];
#pragma unroll
      for (int i = 0; i < WORDS; i++)
        if constexpr (OUTPUT == FLOAT)
          words[i] = __float_as_uint(v[i]);
        else
          words[i] = to_bf16x2(v[2 * i], v[2 * i + 1]);
      u32* to = (u32*)(rows[second] + (first_tile / 2 + pair) * PAIR_BYTES);
      if (rows[second] && first_tile + 2 * pair < tiles)
        store_words<WORDS>(to + threadIdx.x % 4 * WORDS, words);
    }
}
