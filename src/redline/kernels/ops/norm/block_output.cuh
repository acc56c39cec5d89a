// Sums the output of attention or an MLP, as `BlockOutput` in batch.py describes it.
//
//   HIDDEN    the width of a row
//   PARTS     rows to sum for each token; 0 if there is no output to add
//   RANKED    the parts come from ranks, and are stored rank after rank; the sum is rounded to bf16
//   WEIGHTED  whether the parts have weights
//   SHARED    whether a shared expert's row is added last
//   SLICES    above 0: that row is weighted by the sigmoid of a logit in this many split-K slices
#pragma once
#include "common.cuh"

struct BlockOutput {
  const u16* values;
  const float* weights;
  const u16* shared_values;
  const float* shared_logits;
  int pitch;  // the row pitch of `shared_logits`; or if RANKED, the number of rows for each rank

  // One of a token's parts, or after those the shared expert's row.
  DEVICE const u16* row(size_t token, int part) const {
    if (part == PARTS) return shared_values + token * HIDDEN;
    return values + (RANKED ? (size_t)part * pitch + token : token * PARTS + part) * HIDDEN;
  }

  // Sums eight columns of a token's parts, in order.
  DEVICE void sum(float* out, size_t token, int column) const {
    constexpr int ROWS = PARTS + SHARED;
    uint4 parts[ROWS + !ROWS];
    float factors[ROWS + !ROWS], logit = 0.f;
#pragma unroll
    for (int j = 0; j < PARTS; j++) {
      parts[j] = load_fresh((const uint4*)(row(token, j) + column));
      factors[j] = WEIGHTED ? load_fresh(weights + token * PARTS + j) : 1.f;
    }
    if constexpr (SHARED) {
      parts[ROWS - 1] = load_fresh((const uint4*)(row(token, PARTS) + column));
#pragma unroll
      for (int j = 0; j < SLICES; j++)
        logit += load_fresh(shared_logits + (token * SLICES + j) * pitch);
      factors[ROWS - 1] = SLICES ? fast_sigmoid(logit) : 1.f;
    }
#pragma unroll
    for (int i = 0; i < 8; i++) out[i] = 0.f;
#pragma unroll
    for (int j = 0; j < ROWS; j++) {
      // A row of weight 0 may never have been written, so it is masked to zero. With a branch
      // instead, the assembler would delay the row's load until the weight had arrived.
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
