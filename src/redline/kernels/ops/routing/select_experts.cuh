// Top-k selection of one token's experts by a warp. route.cu describes EXPERTS, TOP_K, SCORING and
// HASHED.
#pragma once
#include "common.cuh"

constexpr int PER_LANE = (EXPERTS + 31) / 32;

DEVICE float from_sort_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// The router's parameters. Hash routing finds a token's id in `history`, by its cache slot.
struct Rule {
  const float* bias;
  const int *table, *history, *slots;
  int renormalize;
  float scale;
};

DEVICE float score_of(float logit) {
  if (SCORING == 1) return 1.f / (1.f + expf(-logit));
  return SCORING ? sqrtf(fmaxf(logit, 0.f) + log1pf(expf(-fabsf(logit)))) : logit;
}

// A lane's three best keys that are not taken yet, best first. Few tokens take all three from one
// lane, so most look at their keys only once.
struct Best {
  u32 keys[3] = {}, experts[3] = {};

  // Experts must come in ascending order, so that a tie goes to the earlier.
  DEVICE void offer(u32 key, u32 expert) {
#pragma unroll
    for (int i = 2; i >= 0; i--) {
      const bool shifts = i > 0 && key > keys[i - (i > 0)];
      if (key > keys[i]) {
        experts[i] = shifts ? experts[i - (i > 0)] : expert;
        keys[i] = shifts ? keys[i - (i > 0)] : key;
      }
    }
  }

  DEVICE void pop() {
    keys[0] = keys[1], keys[1] = keys[2];
    experts[0] = experts[1], experts[1] = experts[2];
  }
};

struct Never {
  DEVICE bool operator()(int, int) const { return false; }
};

// Lane j < COUNT gets the j-th best expert and its weight, or -1 and 0 if too few are `allowed`.
// `logit_of` gives an expert's logit. `enough` is called with each j and its expert as soon as that
// is known. If it returns true, the selection stops there, and no weights are computed.
template <int COUNT, typename LogitOf, typename Enough = Never>
DEVICE void select_experts(int& id, float& weight, LogitOf logit_of, int token, const Rule& rule,
                           const int* allowed = nullptr, Enough enough = {}) {
  const int lane = threadIdx.x % 32;
  const bool renormalize = rule.renormalize;
  float values[PER_LANE], biases[PER_LANE];
  u32 keys[PER_LANE], mine = 0;  // a key of 0 marks an expert that cannot be chosen
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    const bool real = i * 32 + lane < EXPERTS;
    values[i] = real ? logit_of(i * 32 + lane) : minus_infinity();
    biases[i] = SCORING && !HASHED && real ? rule.bias[i * 32 + lane] : 0.f;
  }
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    values[i] = score_of(values[i]);
    const bool open = i * 32 + lane < EXPERTS && (!allowed || allowed[i * 32 + lane]);
    keys[i] = open ? sort_key(SCORING ? values[i] + biases[i] : values[i]) : 0;
  }
  if (HASHED && lane < COUNT)
    id = rule.table[(size_t)load_fresh(rule.history + load_fresh(rule.slots + token)) * TOP_K +
                    lane];
  u32 best = ~0u;
  int index = -1;  // with `best`, the last choice
#pragma unroll 1
  for (int choice = 0; choice < (HASHED ? 0 : COUNT);) {
    Best own;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
      const bool open = keys[i] < best || (keys[i] == best && i * 32 + lane > index);
      own.offer(open ? keys[i] : 0, 2 * (i * 32 + lane));
    }
    own.experts[2] |= 1;  // this bit says that the lane has no more
    u32 found = 0;
#pragma unroll 1
    for (; choice < COUNT && found % 2 == 0; choice++) {
      best = __reduce_max_sync(ALL_LANES, own.keys[0]);
      found = __reduce_min_sync(ALL_LANES, own.keys[0] == best ? own.experts[0] : ~0u);
      index = found / 2;
      if (enough(choice, index)) return;
      if (best && index % 32 == lane) own.pop();
      if (lane == choice) id = best ? index : -1, mine = best;
    }
  }
  if constexpr (SCORING > 0) {
    weight = 0.f;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
      const float score = __shfl_sync(ALL_LANES, values[i], id & 31);
      if (lane < COUNT && id >> 5 == i) weight = score;
    }
    weight *= rule.scale / (renormalize ? lanes_sum(weight) + 1e-20f : 1.f);
    return;
  }
  const float top = from_sort_key(__shfl_sync(ALL_LANES, mine, 0));
  weight = mine ? fast_exp2((from_sort_key(mine) - top) * LOG2_E) : 0.f;
  float total = renormalize ? weight : 0.f;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++)
    if (!renormalize) total += fast_exp2((values[i] - top) * LOG2_E);
  weight *= fast_reciprocal(lanes_sum(total));
}
