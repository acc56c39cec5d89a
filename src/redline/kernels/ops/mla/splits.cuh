// How sparse attention cuts a token's rows into splits, and merges their results in order.
//
// The order of the sums depends only on how many rows a token sees. So the bits are the same
// whether one block merges all the splits, or several blocks (`pieces`) store theirs for
// merge_splits.cu.
//
//   HEADS        query heads
//   WINDOW       the sliding window's length in positions; 0 for MLA
//   POOL         entries per pick; the entries after the last whole pool are always attended
//   DRAFT_BLOCK  unless it is 0, tokens come in blocks of this many, and a token's window ends at
//                the last one of its block
#pragma once
#include "cache_rows.cuh"
#include "masked_tokens.cuh"

constexpr int SPLIT_KEYS = 64, MAX_SPLITS = 32;  // must match gpu.py

// The rows that a token sees.
struct SeenRows {
  int row, position;
  int window_end;    // the position after the window's last
  int recent, keys;  // the rows that it sees in the window, and in all
  int split_keys, splits;

  // `ratio` is 0 in a layer without entries. `top_k` is 0 if all visible entries are attended.
  DEVICE SeenRows(int token, int row, int position, const Tokens& tokens, int ratio, int top_k)
      : row(row), position(position) {
    const int visible = ratio ? (position + 1) / ratio : 0;
    window_end = position + 1;
#if DRAFT_BLOCK
    window_end = load_fresh(tokens.positions + (token / DRAFT_BLOCK + 1) * DRAFT_BLOCK - 1) + 1;
#endif
    recent = min(window_end, WINDOW);
    // A padding token also gets one key.
    keys = max(1, recent + (top_k ? min(visible, top_k) : visible));
    split_keys = divide_up(keys, SPLIT_KEYS * MAX_SPLITS) * SPLIT_KEYS;
    if (POOL > 1) {
      // The tail takes the keys just past a power of two, so splits grow in smaller steps.
      constexpr int STEP = SPLIT_KEYS / 2;
      keys = max(1, min(visible / POOL, top_k) * POOL + visible % POOL);
      split_keys = max(SPLIT_KEYS, divide_up(keys, STEP * MAX_SPLITS) * STEP);
    }
    splits = divide_up(keys, split_keys);
  }

  // The entry that is the token's key `number`, counted from the end of the window.
  DEVICE int entry(const int* picks, int number) const {
    if (POOL == 1) return picks ? load_fresh(picks + number) : number;
    if (number >= keys - (position + 1) % POOL) return position + 1 - (keys - number);
    return load_fresh(picks + number / POOL) * POOL + number % POOL;
  }

  DEVICE int first_split(int piece, int pieces) const { return divide_up(splits * piece, pieces); }
  DEVICE int first_key(int split) const { return min(keys, split * split_keys); }
};

// A softmax over some splits of a query row: the score whose weight is 1, as a base-2 logarithm,
// the total weight, and COUNT of the weighted sums.
template <int COUNT>
struct Merged {
  float top = -1e30f, total = 0.f, sums[COUNT] = {};

  // `next` is laid out as mma() leaves it.
  DEVICE void add(float next_top, float next_total, const float* next) {
    const float both = fmaxf(top, next_top);
    const float ours = fast_exp2(top - both), theirs = fast_exp2(next_top - both);
    top = both, total = fmaf(total, ours, next_total * theirs);
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] = fmaf(sums[i], ours, next[i / 2 * 4 + i % 2] * theirs);
  }
};

// What the blocks store of a query row's splits.
struct Stored {
  uint2 sums[MAX_SPLITS][VALUES / 2];  // pairs of floats
  uint2 softmax[MAX_SPLITS];           // `top` and `total`
};
