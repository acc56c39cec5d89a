// An entry of decode.cu's work list: a range of one token's KV splits. work.py builds the list.
#pragma once
#include "common.cuh"

struct __align__(16) DecodeWork {
  int token, row, position, split_tokens;
  int first_split, end_split, first_partial;
  int cached_before;  // how many of the request's positions earlier steps have cached

  DEVICE int splits() const { return position / split_tokens + 1; }
  DEVICE int end_of(int split) const { return min(position + 1, (split + 1) * split_tokens); }
  DEVICE bool empty() const { return first_split == end_split; }

  // Moves the token to an earlier position. With speculation, the host plans as if all drafts were
  // accepted, and the device corrects that. The token's entries still cover all its splits, though
  // some entries may become empty.
  DEVICE void move_back(int true_position) {
    constexpr int MIN_SPLIT_TOKENS = 128, MAX_SPLITS = 32;  // must match work.py
    const bool last = end_split == splits();
    position = true_position;
    split_tokens = max(MIN_SPLIT_TOKENS, (position / (PAGE_TOKENS * MAX_SPLITS) + 1) * PAGE_TOKENS);
    first_split = min(first_split, splits());
    end_split = last ? splits() : min(end_split, splits());
  }
};
