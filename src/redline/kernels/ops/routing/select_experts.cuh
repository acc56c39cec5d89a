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

  DEVICE float bias_of(int expert) const {
    return SCORING && !HASHED && expert < EXPERTS ? bias[expert] : 0.f;
  }

  DEVICE int hashed_expert(int token, int choice) const {
    return table[(size_t)load_fresh(history + load_fresh(slots + token)) * TOP_K + choice];
  }
};

DEVICE float score_of(float logit) {
  if (SCORING == 1) return 1.f / (1.f + expf(-logit));
  return SCORING ? sqrtf(fmaxf(logit, 0.f) + log1pf(expf(-fabsf(logit)))) : logit;
}

// An expert's score, and the key by which it is chosen. A key of 0 means that it cannot be.
struct __align__(8) Candidate {
  float score;
  u32 key;

  static DEVICE Candidate of(float logit, float bias) {
    const float score = score_of(logit);
    return {score, sort_key(SCORING ? score + bias : score)};
  }

  static DEVICE Candidate none() { return {minus_infinity(), 0}; }
};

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

// Lane j < COUNT gets the j-th best expert and its weight, or -1 and 0 if too few can be chosen.
// `candidates[i]` is expert 32 i + lane. `enough` is called with each j and its expert as soon as
// that is known. If it returns true, the selection stops there, and no weights are computed.
template <int COUNT, typename Enough = Never>
DEVICE void choose_experts(int& id, float& weight, const Candidate* candidates, int token,
                           const Rule& rule, Enough enough = {}) {
  const int lane = threadIdx.x % 32;
  const bool renormalize = rule.renormalize;
  if (HASHED && lane < COUNT) id = rule.hashed_expert(token, lane);
  u32 mine = 0;
  u32 best = ~0u;
  int index = -1;  // with `best`, the last choice
#pragma unroll 1
  for (int choice = 0; choice < (HASHED ? 0 : COUNT);) {
    Best own;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
      const u32 key = candidates[i].key;
      const bool open = key < best || (key == best && i * 32 + lane > index);
      own.offer(open ? key : 0, 2 * (i * 32 + lane));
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
      const float score = __shfl_sync(ALL_LANES, candidates[i].score, id & 31);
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
    if (!renormalize) total += fast_exp2((candidates[i].score - top) * LOG2_E);
  weight *= fast_reciprocal(lanes_sum(total));
}

// The same from logits, which `logit_of` gives for each expert. If some experts are `allowed`, only
// those can be chosen.
template <int COUNT, typename LogitOf>
DEVICE void select_experts(int& id, float& weight, LogitOf logit_of, int token, const Rule& rule,
                           const int* allowed = nullptr) {
  const int lane = threadIdx.x % 32;
  float logits[PER_LANE], biases[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    logits[i] = i * 32 + lane < EXPERTS ? logit_of(i * 32 + lane) : minus_infinity();
    biases[i] = rule.bias_of(i * 32 + lane);
  }
  Candidate candidates[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    candidates[i] = Candidate::of(logits[i], biases[i]);
    if (i * 32 + lane >= EXPERTS || (allowed && !allowed[i * 32 + lane])) candidates[i].key = 0;
  }
  choose_experts<COUNT>(id, weight, candidates, token, rule);
}
