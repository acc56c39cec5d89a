// Which of the two attention kernels takes a token.
#pragma once
#include "common.cuh"

constexpr int VALUES = 512;  // how many of a cache row's first values are the attention's value

// masked_attention.cu takes the prompt tokens at positions below `reach`, and sparse_attention.cu
// all others. The two round differently, so only a token's kind and position may choose.
struct MaskedTokens {
  const int* prompt_count;
  int reach;

  DEVICE bool has(int token, int position) const {
    return position < reach && token < load_fresh(prompt_count);
  }
};
