// The arithmetic of one split, which decode.cu and decode_group.cu share so that a token gets the
// same bits from both. The rows of an mma are one token's query heads, and lane 4 g + t has head g
// of each eight.
//
// Both kernels sum a score in one chain over the dimensions, 16 at a time. They sum the values in
// one chain over a split's slices, where a slice is two adjacent tiles of `key_in`.
#pragma once
#include "decode_splits.cuh"

constexpr int GROUP = HEADS / KV_HEADS, OCTETS = (GROUP + 7) / 8;
// Weights are scaled by 2 to this power, so that fewer are subnormal in fp16.
constexpr float HEADROOM = FP8_CACHE ? 10.f : 0.f;

// The key, within a page, in a column of one of the page's eight tiles of scores.
DEVICE int key_in(int tile, int column) { return 8 * column + tile; }

// Lanes past the group's end repeat its last head, and write nothing.
DEVICE bool has_head(int octet) { return 8 * octet + threadIdx.x % 32 / 4 < GROUP; }
DEVICE int my_head(int octet) { return min(8 * octet + (int)threadIdx.x % 32 / 4, GROUP - 1); }

// With an FP8 cache the mmas take fp16, to which one instruction widens two cached numbers.
DEVICE void multiply(float* c, const u32* a, u32 b0, u32 b1) {
  FP8_CACHE ? mma_fp16(c, a, b0, b1) : mma(c, a, b0, b1);
}

DEVICE u32 to_operands(float low, float high) {
  return FP8_CACHE ? to_fp16x2(low, high) : to_bf16x2(low, high);
}

DEVICE u32 query_operands(u32 pair) {
  return FP8_CACHE ? to_fp16x2(low_bf16(pair), high_bf16(pair)) : pair;
}

// What one token does for one KV head in a work entry.
struct TokenPart : DecodeToken {
  int kv_head;
  int last;  // its last_key
  int first_split, split_size;
  int begin, end;  // its keys here

  static DEVICE TokenPart of(DecodeToken token, u32 entry_begin, u32 entry_end, int kv_head) {
    const int last = last_key(token.position), size = split_tokens(last);
    const int first = entry_begin / size, end = min(last + 1, (int)(entry_end / size) * size);
    return {token, kv_head, last, first, size, first * size, end};
  }

  DEVICE bool has_keys() const { return token >= 0 && begin < end; }
  // Whether the block merges the splits itself. Otherwise it stores them.
  DEVICE bool has_all_splits() const { return first_partial < 0; }
  DEVICE int head(int octet) const { return kv_head * GROUP + my_head(octet); }
  DEVICE int stored_head(int split, int octet) const {
    return (first_partial + split) * HEADS + head(octet);
  }
};

// The item that a block takes in a round. The rounds go back and forth, since the list is sorted.
DEVICE int item_in_round(int round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// The online softmax of a warp's slices of each page, over one split. With fewer than four slices,
// the block's first warps share the token. That changes no bit: a maximum is exact in any order,
// and each slice has its own total weight.
template <int SLICES>
struct SplitSoftmax {
  static constexpr int SHARERS = 4 / SLICES;
  float top[2] = {NO_SCORE, NO_SCORE}, totals[2][SLICES] = {};
  float kept[2];  // the factor by which the last page rescaled the earlier sums

  // Gives each of the token's warps what the others have for this lane's heads.
  static DEVICE void share(float (*by_warp)[16], const float* mine) {
    if constexpr (SHARERS > 1) {
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++)
        by_warp[threadIdx.x / 32][8 * octet + threadIdx.x % 32 / 4] = mine[octet];
      sync_first<32 * SHARERS>();
    }
  }

  static DEVICE float shared_by(int sharer, const float (*by_warp)[16], int octet) {
    return by_warp[sharer][8 * octet + threadIdx.x % 32 / 4];
  }

  // Hides the page's keys after `last`.
  static DEVICE void mask(float (*scores)[4], int last) {
    if (last >= PAGE_TOKENS - 1) return;
    const int first_tile = threadIdx.x / 32 % SHARERS * 2 * SLICES;
#pragma unroll
    for (int i = 0; i < 8 * SLICES; i++)
      if (key_in(first_tile + i / 4, threadIdx.x % 4 * 2 + i % 2) > last)
        scores[i / 4][i % 4] = minus_infinity();
  }

  // Turns a page's scores into weights, laid out as the A operands of the values' mmas.
  DEVICE void weigh(u32 (*weights)[4], const float (*scores)[4], float (*tops)[16], float scale) {
    float most[2];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      most[octet] = fmaxf(scores[0][2 * octet], scores[0][2 * octet + 1]);
#pragma unroll
      for (int tile = 1; tile < 2 * SLICES; tile++)
        most[octet] =
            fmaxf(most[octet], fmaxf(scores[tile][2 * octet], scores[tile][2 * octet + 1]));
      most[octet] = lanes_max<1, 4>(most[octet]);
    }
    share(tops, most);
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
      for (int sharer = 0; sharer < SHARERS; sharer++)
        if (SHARERS > 1) most[octet] = fmaxf(most[octet], shared_by(sharer, tops, octet));
      const float new_top = fmaxf(top[octet], fmaf(most[octet], scale, -HEADROOM));
      kept[octet] = fast_exp2(top[octet] - new_top), top[octet] = new_top;
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++) {
        float w[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
          w[i] = fast_exp2(fmaf(scores[2 * slice + i / 2][2 * octet + i % 2], scale, -new_top));
        weights[slice][octet] = to_operands(w[0], w[1]);
        weights[slice][2 + octet] = to_operands(w[2], w[3]);
        totals[octet][slice] =
            fmaf(totals[octet][slice], kept[octet], (w[0] + w[1]) + (w[2] + w[3]));
      }
    }
  }

  // The sum of COUNT numbers, as a balanced tree.
  template <int COUNT>
  static DEVICE float tree_sum(const float* v) {
    if constexpr (COUNT == 1)
      return v[0];
    else
      return tree_sum<COUNT / 2>(v) + tree_sum<COUNT / 2>(v + COUNT / 2);
  }

  // The split's total weights. The four slices are added in one tree, whichever warps have them.
  DEVICE void finish(float* total, float (*by_warp)[16]) const {
    float parts[4];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++)
        parts[slice] = lanes_sum<1, 4>(totals[octet][slice]);
      total[octet] = tree_sum<SLICES>(parts);
    }
    share(by_warp, total);
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
      for (int sharer = 0; sharer < SHARERS; sharer++)
        parts[sharer] = SHARERS > 1 ? shared_by(sharer, by_warp, octet) : total[octet];
      total[octet] = tree_sum<SHARERS>(parts);
    }
  }
};

// One head's largest score and total weight, over the splits that a block has merged.
struct MergedSoftmax {
  float top = NO_SCORE, total = 0.f;

  DEVICE Merge add(float split_top, float split_total) {
    const Merge merge = Merge::of(top, split_top);
    merge.add(total, split_total), top = fmaxf(top, split_top);
    return merge;
  }
};

// In a stored head, a lane's `i`th word lies this far after its first.
DEVICE int word_offset(int i) { return i / 4 * 16 + i % 4; }

// A token's weighted values over one split, for a warp's COLUMNS tiles of eight dimensions. With an
// FP8 cache, the even and the odd ones of 16 dimensions each make a tile.
template <int COLUMNS>
struct Sums {
  float split[COLUMNS][4];

  DEVICE void rescale(const float* kept) {
#pragma unroll
    for (int i = 0; i < 4 * COLUMNS; i++)
      if (i % 4 / 2 < OCTETS) split[i / 4][i % 4] *= kept[i % 4 / 2];
  }

  // The split's result for a head, as this lane's `i`th stored word.
  DEVICE u32 word(int octet, int i) const {
    if (FP8_CACHE)
      return to_bf16x2(split[i & ~1][2 * octet + i % 2], split[i | 1][2 * octet + i % 2]);
    return to_bf16x2(split[i][2 * octet], split[i][2 * octet + 1]);
  }

  // `mine` is the lane's first word of the head.
  DEVICE void store(u32* mine, int octet) const {
#pragma unroll
    for (int i = 0; i < COLUMNS; i += 4)
      if (has_head(octet))
        *(uint4*)(mine + word_offset(i)) =
            make_uint4(word(octet, i), word(octet, i + 1), word(octet, i + 2), word(octet, i + 3));
  }
};

// The same for one head, over the splits that a block has merged.
template <int COLUMNS>
struct MergedSums {
  float4 fours[COLUMNS / 2];  // the dimensions of two words

  DEVICE void add(const Sums<COLUMNS>& sums, int octet, Merge merge, bool is_first) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) {
      float4 four = is_first ? float4{} : fours[i];
      merge.add_pair(four.x, four.y, sums.word(octet, 2 * i));
      merge.add_pair(four.z, four.w, sums.word(octet, 2 * i + 1));
      fours[i] = four;
    }
  }

  // `mine` is the lane's first pair of the head's output, and `gates` come from load_gates.
  DEVICE void write(u32* mine, int octet, float factor, const u32* gates) const {
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) {
      const float4 four = fours[i / 2];
      const u32 pair =
          output_pair(i % 2 ? four.z : four.x, i % 2 ? four.w : four.y, factor, gates[i]);
      if (has_head(octet)) mine[pair_of_word(word_offset(i))] = pair;
    }
  }
};

// `mine` is the lane's first pair of a head's gates.
template <int COLUMNS>
DEVICE void load_gates(u32* gates, const u32* mine) {
#pragma unroll
  for (int i = 0; i < COLUMNS; i++)
    gates[i] = GATED ? load_fresh(mine + pair_of_word(word_offset(i))) : 0;
}
