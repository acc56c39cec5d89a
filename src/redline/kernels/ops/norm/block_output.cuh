// A block's output, as `Branch` holds it.
//
//   HIDDEN
//   PARTS     rows of the branch per token; 0 without a branch
//   RANKED    the rows are the ranks' parts, a whole rank after another; the sum is rounded to bf16
//   WEIGHTED  the rows have weights
//   SHARED    one more row follows
//   SLICES    above 0: that row is weighted by the sigmoid of a logit, which is in this many slices
#pragma once
#include "common.cuh"

struct BlockOutput {
  const u16* values;
  const float* weights;
  const u16* shared_values;
  const float* shared_logits;
  int pitch;  // of the logits; if RANKED, the rows of each rank

  // Eight columns of a token's rows, summed in order.
  DEVICE void sum(float* out, size_t token, int column) const {
    constexpr int ROWS = PARTS + SHARED;
    uint4 parts[ROWS + !ROWS];
    float factors[ROWS + !ROWS], logit = 0.f;
#pragma unroll
    for (int j = 0; j < PARTS; j++) {
      const size_t row = RANKED ? (size_t)j * pitch + token : token * PARTS + j;
      parts[j] = load_fresh((const uint4*)(values + row * HIDDEN + column));
      factors[j] = WEIGHTED ? load_fresh(weights + token * PARTS + j) : 1.f;
    }
    if constexpr (SHARED) {
      parts[ROWS - 1] = load_fresh((const uint4*)(shared_values + token * HIDDEN + column));
#pragma unroll
      for (int j = 0; j < SLICES; j++)
        logit += load_fresh(shared_logits + (token * SLICES + j) * pitch);
      factors[ROWS - 1] = SLICES ? fast_sigmoid(logit) : 1.f;
    }
#pragma unroll
    for (int i = 0; i < 8; i++) out[i] = 0.f;
#pragma unroll
    for (int j = 0; j < ROWS; j++) {
      // A row without weight may never have been written. Skipping it would make the assembler put
      // its load off until the weight has come.
      const u32 kept = factors[j] != 0.f ? ~0u : 0u;
      const uint4 v = parts[j];
      float part[8];
      unpack_bf16x8(part, make_uint4(mask_or(v.x, kept, 0), mask_or(v.y, kept, 0),
                                     mask_or(v.z, kept, 0), mask_or(v.w, kept, 0)));
#pragma unroll
      for (int i = 0; i < 8; i++) out[i] = fmaf(factors[j], part[i], out[i]);
    }
    if constexpr (RANKED) unpack_bf16x8(out, pack_bf16x8(out));
  }
};
