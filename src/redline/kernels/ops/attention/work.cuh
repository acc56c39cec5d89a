// An item of decode.cu's work: some of a token's splits. work.py builds the list.
#pragma once
#include "common.cuh"

struct __align__(16) DecodeWork {
  int token, row, position, split_tokens;
  int first_split, end_split, first_partial;
  int cached_before;  // positions that were cached before this step

  DEVICE int splits() const { return position / split_tokens + 1; }
  DEVICE int end_of(int split) const { return min(position + 1, (split + 1) * split_tokens); }
  DEVICE bool empty() const { return first_split == end_split; }

  // For a token that turns out to sit earlier than the host allowed for. Its items still share
  // out all its splits, though some may be left with none.
  DEVICE void move_back(int true_position) {
    constexpr int MIN_SPLIT_TOKENS = 128, MAX_SPLITS = 32;  // work.py
    const bool last = end_split == splits();
    position = true_position;
    split_tokens = max(MIN_SPLIT_TOKENS, (position / (PAGE_TOKENS * MAX_SPLITS) + 1) * PAGE_TOKENS);
    first_split = min(first_split, splits());
    end_split = last ? splits() : min(end_split, splits());
  }
};
