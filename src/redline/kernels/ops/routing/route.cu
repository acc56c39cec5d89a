// Selects each token's experts, and sorts the choices into groups for gemm.cu.
//
// A slot is token * TOP_K + choice. `slots` [EXPERTS, capacity] lists each expert's slots. A
// group is up to `group_size` slots of one expert, stored as (expert, offset in `slots`, tokens,
// first row). Rows number all the slots, sorted by expert. Atomics decide where a slot sits in its
// list, which does not affect that token's result.
//
//   EXPERTS, TOP_K
//   THREADS   at least EXPERTS; a warp takes one token at a time
//   SLICES    split-K slices of a token's logits, which are summed in order
//   SCORING   0 weights by a softmax. 1 (sigmoid) and 2 (square root of softplus) select by score
//             plus bias, and weight by the score
//   HASHED    whether a table gives each token's experts
//   GIVEN     whether `ids` is an input, so that only the groups are made
//   GROUPS    0 makes no groups
//   BASELINE  above 0: Opportunistic Expert Activation, which selects only among the experts that
//             are in some token's best BASELINE. It needs a single block
//   HELD      above 0: this rank holds only this many experts, from FIRST_HELD on, and ids count
//             from there. Other choices get id -1 and weight 0. It needs GROUPS
//   KINDS     whether prompt tokens get groups of their own (group_kinds.cuh). `count` then has
//             their range too. They fill an expert's list from its end
#include "group_kinds.cuh"
#include "select_experts.cuh"

constexpr int WARPS = THREADS / 32;
// One cache line each, so that atomics on different experts overlap.
constexpr int COUNTER_PITCH = 32;

DEVICE float load_logit(const float* logits, int pitch) {
  float sum = load_fresh(logits);
#pragma unroll
  for (int slice = 1; slice < SLICES; slice++) sum += load_fresh(logits + slice * pitch);
  return sum;
}

// Thread e passes the number of expert e's tokens. They are cut into groups of about equal size, at
// multiples of the step in which gemm.cu computes tokens. Groups of its `prompts` come first.
DEVICE void make_groups(uint4* groups, int* group_count, int tokens, int prompts, int size,
                        int capacity) {
  constexpr int USED_WARPS = (EXPERTS + 31) / 32;
  __shared__ int warp_groups[USED_WARPS], warp_rows[USED_WARPS];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, needed = divide_up(tokens, size);
  const int prompt_size = KINDS ? 2 * size : 1;
  const int rest = prompts ? (prompts - 1) % prompt_size + 1 : 0;
  const int joined = can_join(rest, tokens, prompt_size) ? rest : 0;
  int group = needed + divide_up(prompts - joined, prompt_size), row = tokens + prompts;
  if (warp < USED_WARPS) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int groups_below = __shfl_up_sync(ALL_LANES, group, distance);
      const int rows_below = __shfl_up_sync(ALL_LANES, row, distance);
      if (lane >= distance) group += groups_below, row += rows_below;
    }
    if (lane == 31) warp_groups[warp] = group, warp_rows[warp] = row;
  }
  __syncthreads();
  if (threadIdx.x >= EXPERTS) return;
#pragma unroll
  for (int w = 0; w < USED_WARPS; w++)
    if (w < warp) group += warp_groups[w], row += warp_rows[w];
  if (threadIdx.x == EXPERTS - 1) *group_count = group;
  for (int left = prompts; left > joined; left -= prompt_size)
    groups[group - needed - divide_up(left - joined, prompt_size)] =
        make_uint4(PROMPT_GROUP + threadIdx.x, (threadIdx.x + 1) * capacity - left,
                   min(left, prompt_size), row - tokens - left);
  for (int left = needed, done = 0; left > 0; left--) {
    const int step = size > 32 ? 16 : 8;
    const int even = left == 1 ? tokens - done : divide_up(tokens - done, left * step) * step;
    const int taken = min(size, even);
    groups[group - left] = make_uint4(threadIdx.x + joined * JOINED_TOKEN,
                                      threadIdx.x * capacity + done, taken, row - tokens + done);
    done += taken;
  }
}

KERNEL(THREADS, 1)
route(const float* logits, const int* count, int* ids, float* weights, int* slots, uint4* groups,
      int* group_count, int* counters, Rule rule, int logits_pitch, int group_size, int capacity) {
  __shared__ int tokens_of[EXPERTS][1 + KINDS], wanted[EXPERTS];
  pdl_release();
  const int lane = threadIdx.x % 32, tokens = load_fresh(count);
  const int first_token = warp_index() * gridDim.x + blockIdx.x;
  const bool alone = gridDim.x == 1;
  const int prompt_start = KINDS ? load_fresh(count + 1) : 0;
  const int prompt_end = KINDS ? load_fresh(count + 2) : 0;
  if (threadIdx.x < EXPERTS) tokens_of[threadIdx.x][0] = tokens_of[threadIdx.x][KINDS] = 0;
  if (threadIdx.x < EXPERTS) wanted[threadIdx.x] = 0;
  if constexpr (SCORING && !HASHED) {
    __shared__ float bias[EXPERTS];
    if (threadIdx.x < EXPERTS) bias[threadIdx.x] = rule.bias[threadIdx.x];
    rule.bias = bias;
  }
  __syncthreads();
  pdl_wait();

  int id = -1;
  float weight;
  auto logits_of = [&](size_t token) {
    const float* row = logits + token * SLICES * logits_pitch;
    return [=](int expert) { return load_logit(row + expert, logits_pitch); };
  };
  if constexpr (BASELINE > 0) {
    for (int token = first_token; token < tokens; token += WARPS) {
      select_experts<BASELINE>(id, weight, logits_of(token), token, rule);
      if (lane < BASELINE) wanted[id] = 1;
    }
    __syncthreads();
  }

  for (int token = first_token; token < tokens; token += gridDim.x * WARPS) {
    const int slot = token * TOP_K + lane;
    if constexpr (GIVEN) {
      if (lane < TOP_K) id = load_fresh(ids + slot);
    } else {
      select_experts<TOP_K>(id, weight, logits_of(token), token, rule, BASELINE ? wanted : nullptr);
      if constexpr (HELD > 0) {
        id -= FIRST_HELD;
        if (id < 0 || id >= HELD) id = -1, weight = 0.f;
      }
      if (lane < TOP_K) ids[slot] = id, weights[slot] = weight;
    }
    if (GROUPS && lane < TOP_K && id >= 0) {
      const bool prompt = KINDS && token >= prompt_start && token < prompt_end;
      const int rank = alone ? atomicAdd(tokens_of[id] + prompt, 1)
                             : atomicAdd(counters + (id + 1) * COUNTER_PITCH + prompt, 1);
      slots[id * capacity + (prompt ? capacity - 1 - rank : rank)] = slot;
    }
  }
  if (!GROUPS) return;

  __syncthreads();
  if (!alone && !arrive_last<THREADS>(counters, 1, gridDim.x)) return;
  int mine[2] = {};
  if (threadIdx.x < EXPERTS) {
#pragma unroll
    for (int kind = 0; kind <= KINDS; kind++) {
      int* counter = counters + (threadIdx.x + 1) * COUNTER_PITCH + kind;
      mine[kind] = alone ? tokens_of[threadIdx.x][kind] : load_fresh(counter);
      if (!alone) *counter = 0;
    }
  }
  make_groups(groups, group_count, mine[0], mine[1], group_size, capacity);
}
