// What index_scores.cu hands to topk.cu: the scores of a *round* of tokens, as sort keys.
//
// A token's *samples* are one score from each span of 2^shift entries. topk.cu estimates its
// threshold from them. They affect the speed, and never a pick.
#pragma once
#include "common.cuh"

// A launch is given the round that the longest possible context needs. If a step has several
// rounds, index_scores.cu enlarges them as far as the step's contexts allow, and the last ones stay
// empty.
struct Round {
  int first_token, tokens, pitch;  // the pitch of a token's scores
};

struct Scores {
  u32 *all, *samples;
  int* arrivals;    // for each token, the blocks of topk.cu that have finished their slice
  Round* enlarged;  // null if the step has one round
  int sample_pitch, shift;

  // The place within a span is a hash, so that periodic text does not bias the samples.
  DEVICE bool is_sample(u32 entry) const {
    const u32 span = entry >> shift;
    return entry - (span << shift) == span * 0x9e3779b1u >> (32 - shift);
  }
};
