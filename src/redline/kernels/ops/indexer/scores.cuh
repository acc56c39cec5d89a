// A token's *samples* are one score from each span of 2^shift entries. index_scores.cu stores them,
// and topk.cu estimates its threshold from them. They affect the speed, and never a pick.
#pragma once
#include "common.cuh"

// One round's scores and samples, as sort keys, with a row for each token.
struct Scores {
  u32 *all, *samples;
  int* arrivals;  // for each token, the blocks of topk.cu that have finished their slice
  int pitch, sample_pitch, shift;

  // The place within a span is a hash, so that periodic text does not bias the samples.
  DEVICE bool is_sample(u32 entry) const {
    const u32 span = entry >> shift;
    return entry - (span << shift) == span * 0x9e3779b1u >> (32 - shift);
  }
};
