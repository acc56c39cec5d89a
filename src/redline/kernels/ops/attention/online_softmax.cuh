// What the attention kernels for prompts share. Their query rows are the tensor cores' A operand,
// so a lane holds parts of two rows.
#pragma once
#include "ring.cuh"

// The online softmax of this lane's two rows: the score whose weight is 1, this lane's share of the
// total weight, and the factor by which the last block rescaled the earlier sums. `top` follows the
// largest score only when that is SLACK above it, so most blocks rescale nothing.
struct Softmax {
  static constexpr float SLACK = 8.f;  // in powers of two
  float top[2] = {-1e30f, -1e30f}, total[2] = {}, kept[2];

  // Turns scores into weights. `visible` is the last key of the block that each row may see.
  template <int COLUMNS, bool MASKED, int OWN_ROWS = 2>
  DEVICE void weigh(float* s, const int* visible, float scale) {
    if (OWN_ROWS == 2) pin_all<COLUMNS / 2>(s);
#pragma unroll
    for (int r = 0; r < OWN_ROWS; r++) {
      float largest = minus_infinity(), sum = 0.f;
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; i++) {
        float& score = s[i / 2 * 4 + 2 * r + i % 2];
        if (MASKED && i / 2 * 8 + i % 2 > visible[r] - 2 * (int)(threadIdx.x % 4))
          score = minus_infinity();
        largest = fmaxf(largest, score);
      }
      largest = lanes_max<1, 4>(largest) * scale;
      const float new_top = largest > top[r] + SLACK ? largest : top[r];
#pragma unroll
      for (int i = 2 * r; i < COLUMNS / 2; i += 4) {
        s[i] = fast_exp2(fmaf(s[i], scale, -new_top));
        s[i + 1] = fast_exp2(fmaf(s[i + 1], scale, -new_top));
        sum += s[i] + s[i + 1];
      }
      kept[r] = fast_exp2(top[r] - new_top);
      top[r] = new_top, total[r] = fmaf(total[r], kept[r], sum);
    }
  }

  // Starts row `r` with a logit that has a weight but no value.
  DEVICE void add_sink(int r, float logit) {
    top[r] = logit * LOG2_E, total[r] = threadIdx.x % 4 == 0;
  }

  // Takes in an earlier split's softmax for row `r`, and gives the factors for both splits' sums.
  DEVICE void merge(int r, float their_top, float their_total, float& theirs, float& ours) {
    const float both = fmaxf(their_top, top[r]);
    theirs = fast_exp2(their_top - both), ours = fast_exp2(top[r] - both);
    top[r] = both, total[r] = fmaf(their_total, theirs, total[r] * ours);
  }
};

// A 4 x 4 transpose within each four lanes: lane t gives words[j] to lane j, and gets words[t] from
// each.
DEVICE void transpose_fours(u32* words) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2)
#pragma unroll
    for (int j = 0; j < 4; j++) {
      if (j & bit) continue;
      const bool upper = threadIdx.x & bit;
      const u32 got = __shfl_xor_sync(ALL_LANES, upper ? words[j] : words[j | bit], bit);
      words[j] = upper ? got : words[j], words[j | bit] = upper ? words[j | bit] : got;
    }
}
