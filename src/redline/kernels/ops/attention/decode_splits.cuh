// What decode.cu, decode_group.cu and merge_partials.cu share: a token's splits, and the arithmetic
// that merges them.
//
// The order of a token's sums depends only on its position, which fixes the splits. Each split is
// summed from zero and rounded to bf16, and the splits are merged in order. So the bits are the
// same whether one block computes and merges all the splits, or several blocks store them.
//
//   HEADS, KV_HEADS, HEAD_DIM, FP8_CACHE, GATED  see cache.cuh
//   MAX_SPLITS  the most splits of a token; a multiple of 32
//   TOKENS      the most tokens of a work entry
//   PICKS       if defined, a token sees only this many picked blocks of BLOCK_TOKENS, and then its
//               own block if that is unfinished. Those keys take the place of the pages
#pragma once
#include "cache.cuh"
#include "work.cuh"

constexpr float NO_SCORE = -1e30f;   // the largest score of no keys; scores are base-2 logarithms
constexpr int PAIRS = HEAD_DIM / 2;  // words in a head of bf16

// The index of the token's own key among those that it sees.
DEVICE int last_key(int position) {
#if PICKS
  return position - max((position + 1) / BLOCK_TOKENS - PICKS, 0) * BLOCK_TOKENS;
#else
  return position;
#endif
}

// The size of a token's splits. It must match `split_tokens` in work.py.
DEVICE int split_tokens(u32 last_key) {
  const int least = min(max((int)last_key / (32 * PAGE_TOKENS) + 1, 2), 4);
  return max(least, (int)(last_key / (PAGE_TOKENS * MAX_SPLITS)) + 1) * PAGE_TOKENS;
}

// The factors by which a merge multiplies the earlier splits' sums, and the next split's.
struct Merge {
  float earlier, next;

  // Takes the largest score of the earlier splits, and of the next.
  static DEVICE Merge of(float top, float next_top) {
    const float both = fmaxf(top, next_top);
    return {fast_exp2(top - both), fast_exp2(next_top - both)};
  }

  DEVICE void add(float& sum, float more) const { sum = fmaf(sum, earlier, more * next); }
  DEVICE void add_pair(float& low, float& high, u32 pair) const {
    add(low, low_bf16(pair)), add(high, high_bf16(pair));
  }
};

// The workspace. A slot holds one split of one token.
struct Partials {
  u32* sums;     // [slots, HEADS, PAIRS], in the order of pair_of_word
  uint2* stats;  // [slots, HEADS] the largest score and the total weight, in fp32
};

// Which pair of dimensions a stored word holds. Of 16 words, lane 4 g + t computes 4 t to 4 t + 3.
DEVICE int pair_of_word(int word) {
  const int t = word / 4 % 4, i = word % 4;
  return word / 16 * 16 + (FP8_CACHE ? i / 2 * 8 + 2 * t + i % 2 : 4 * i + t);
}

DEVICE const u32* gate_pairs(const u16* qkv, int token, int head) {
  return (const u32*)(projected(qkv, token, head) + CHUNKS);
}

DEVICE float output_factor(float total, float value_scale) {
  return value_scale * fast_reciprocal(total);
}

DEVICE u32 output_pair(float low, float high, float factor, u32 gates) {
  return gate_pair(to_bf16x2(low * factor, high * factor), gates);
}
