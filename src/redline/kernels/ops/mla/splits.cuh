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

constexpr int VALUES = 512, TILES = HEADS > 8 ? 2 : 1, BLOCK_HEADS = 8 * TILES;
constexpr int PARTS = (HEADS + BLOCK_HEADS - 1) / BLOCK_HEADS;
constexpr int SPLIT_KEYS = 64, MAX_SPLITS = 32;  // must match gpu.py

// One token, with up to BLOCK_HEADS of its heads.
struct HeadTile {
  int token, first_head, row, position;
  int window_end;    // the position after the window's last
  int recent, keys;  // the rows that it sees in the window, and in all
  int split_keys, splits;

  // `ratio` is 0 in a layer without entries. `top_k` is 0 if all visible entries are attended.
  DEVICE HeadTile(int index, const Tokens& tokens, int ratio, int top_k) {
    token = index / PARTS, first_head = index % PARTS * BLOCK_HEADS;
    row = load_fresh(tokens.rows + token), position = load_fresh(tokens.positions + token);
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

// A softmax's largest logit, as a base-2 logarithm, and its total weight.
struct SoftmaxStats {
  float top, total;
};

// One warp's weighted sums for 16 value dimensions and 8 heads, not yet divided by the total
// weight. In lane 4 g + t, sums[i] is dimension g + 8 (i / 2) of head 2 t + i % 2.
struct __align__(16) Average {
  float sums[4];
};

// Online-softmax state for 16 M value dimensions of the same heads.
template <int M>
struct Partial {
  Average averages[M];
  SoftmaxStats stats[2];

  DEVICE void merge(const Partial& next) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float top = fmaxf(stats[h].top, next.stats[h].top);
      const float mine = fast_exp2(stats[h].top - top), theirs = fast_exp2(next.stats[h].top - top);
      stats[h] = {top, fmaf(stats[h].total, mine, next.stats[h].total * theirs)};
#pragma unroll
      for (int i = 0; i < 2 * M; i++) {
        float& sum = averages[i / 2].sums[i % 2 * 2 + h];
        sum = fmaf(sum, mine, next.averages[i / 2].sums[i % 2 * 2 + h] * theirs);
      }
    }
  }

  // Normalizes and writes the result. `tile` counts heads in eights. With a WINDOW, the result is
  // rotated back by the token's own position.
  DEVICE void write(u16* out, const HeadTile& head_tile, int tile, int first_value,
                    const Rotations& rotations) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4,
              head = head_tile.first_head + 8 * tile + g;
#pragma unroll
    for (int i = 0; i < 2 * M; i++) {
      const int first = first_value + 8 * i, rope_offset = first - (VALUES - rotations.dims);
      float v[2];
#pragma unroll
      for (int h = 0; h < 2; h++)
        v[h] = averages[i / 2].sums[i % 2 * 2 + h] * fast_reciprocal(stats[h].total);
      if (WINDOW && rope_offset >= 0) {
        const float* angle =
            rotations.table + (size_t)head_tile.position * rotations.dims + (rope_offset + g) / 2;
        const float cos = angle[0], sin = angle[rotations.dims / 2] * (g % 2 ? -1.f : 1.f);
#pragma unroll
        for (int h = 0; h < 2; h++)
          v[h] = fmaf(v[h], cos, __shfl_xor_sync(ALL_LANES, v[h], 4) * sin);
      }
      const u32 pair = transpose_matrix(to_bf16x2(v[0], v[1]));
      if (head < HEADS)
        *(u32*)(out + ((size_t)head_tile.token * HEADS + head) * VALUES + first + 2 * t) = pair;
    }
  }
};

// What a block stores for one split and eight heads. A token's first block merges its own splits,
// and stores the result in the slot of the last of them.
struct Stored {
  Average averages[VALUES / 16][32];
  SoftmaxStats stats[8];
};

DEVICE size_t stored_index(int head_tile, int tile, int split) {
  return ((size_t)head_tile * TILES + tile) * MAX_SPLITS + split;
}
