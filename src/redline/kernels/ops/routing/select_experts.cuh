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

// The maximum of at(FIRST) to at(END - 1). A tree is a shorter chain of instructions than a loop.
template <int FIRST, int END, typename At>
DEVICE u32 largest(At at) {
  if constexpr (END - FIRST == 1)
    return at(FIRST);
  else
    return max(largest<FIRST, (FIRST + END) / 2>(at), largest<(FIRST + END) / 2, END>(at));
}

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
  u32 keys[PER_LANE], mine = 0;  // a key of 0 marks an expert that is already taken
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
#pragma unroll
  for (int choice = 0; choice < (HASHED ? 0 : COUNT); choice++) {
    const u32 best =
        __reduce_max_sync(ALL_LANES, largest<0, PER_LANE>([&](int i) { return keys[i]; }));
    const u32 index = ~__reduce_max_sync(ALL_LANES, largest<0, PER_LANE>([&](int i) {
                                           return keys[i] == best ? ~(u32)(i * 32 + lane) : 0u;
                                         }));
    if (enough(choice, index)) return;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
      if (index == i * 32 + lane) keys[i] = 0;
    if (lane == choice) id = best ? (int)index : -1, mine = best;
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
