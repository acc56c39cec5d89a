// A whole MoE layer for a single token in one launch: router, routing, experts and shared expert.
// It gives the same bits as gemm.cu and route.cu, which need six launches and leave memory idle
// between each two.
//
// There is one block on each SM. All run at once, and pass results through block_exchange.cuh. Each
// chosen expert is computed by EXPERT_BLOCKS blocks. In every block:
//    - one warp computes some of the router's logits, selects the block's expert once all scores
//      are there, and streams its weights;
//    - WARPS warps turn the logits into scores. Then each computes up to one tile of the expert's
//      first GEMM, and up to DOWNS of its second;
//    - one warp streams the shared expert's weights, and one multiplies them, during the routing.
//
//   BLOCKS                       the number of SMs
//   HIDDEN, EXPERTS, TOP_K
//   SCORING, HASHED              see route.cu
//   LIMITED                      whether SwiGLU is clamped
//   SPAN                         the steps of the first GEMM in a stage
//   SLICES                       the router's split-K slices
//   WIDTH, FORMAT                a routed expert's inner width and weight format
//   SHARED_WIDTH, SHARED_FORMAT  the same for the shared expert, where a width of 0 means none;
//                                under a softmax router, its gate's logit follows the experts'
#include "select_experts.cuh"
#include "teams.cuh"

enum { ROUTED_LOADER = WARPS, SHARED_LOADER, SHARED_WARP, ALL_WARPS };
constexpr int THREADS = ALL_WARPS * 32;
constexpr bool HAS_GATE = SHARED_WIDTH > 0 && !SCORING;
constexpr int LOGITS = (EXPERTS + HAS_GATE + 31) / 32 * 32;
// The second tile of a pair starts at the pair's fifth row (packing.py), so it may be all padding.
constexpr int ROUTER_TILES = LOGITS / 16 - (EXPERTS + HAS_GATE + 28 <= LOGITS);
// The exchanged words are the logits, then the shared expert's inner activations, and then those of
// each chosen expert.
constexpr int SHARED_INNER_AT = SLICES * LOGITS,
              ROUTED_INNER_AT = SHARED_INNER_AT + SHARED_WIDTH / 2;

// What a block's warps share.
struct __align__(16) BlockState {
  u32 x[HIDDEN / 2], inner[WIDTH / 2], shared_inner[SHARED_WIDTH / 2 + 4];
  Candidate candidates[LOGITS];
  u64 has_x, has_candidates, has_inner;  // barriers at which all WARPS warps arrive
  u64 has_router, has_shared_inner;
  int expert;
  u32 launch;
};

// Computes and publishes this block's tiles of the router's logits. It borrows `memory` from the
// routed experts' stages. The first blocks get the tiles, because the last may start only when
// the kernel before has left their SM.
DEVICE void publish_logits(BlockState& state, u8* memory, const u8* router, u64* buffer) {
  constexpr int STEPS = HIDDEN / SLICES / STEP, BYTES = STEPS * STEP_BYTES<BF16>;
#pragma unroll 1
  for (int i = blockIdx.x, phase = 0; i < ROUTER_TILES * SLICES; i += BLOCKS, phase ^= 1) {
    if (elect_one()) {
      barrier_expect(&state.has_router, BYTES);
      copy_bulk(memory, router + (size_t)i * BYTES, BYTES, &state.has_router, streaming_policy());
    }
    barrier_wait(&state.has_router, phase), barrier_wait(&state.has_x, 0);
    float c[4] = {};
    const u32* x = state.x + i % SLICES * STEPS * (STEP / 2);
#pragma unroll 2
    for (int step = 0; step < STEPS; step++)
      add_step(c, memory + step * STEP_BYTES<BF16>, x, Scales<BF16>(), step);
    u32 out[WORDS_OF<FLOAT>];
    finish_outputs<FLOAT>(out, c);
    if (threadIdx.x % 32 < 4)
      BlockExchange{buffer, state.launch}.publish<WORDS_OF<FLOAT>>(
          i % SLICES * LOGITS + first_word<FLOAT>(i / SLICES), out);
    fence_async(), __syncwarp();  // the next copy into `memory` must not overtake the reads
  }
}

// The routed warps turn the logits into candidates, with a thread for each expert.
struct Scorer {
  static constexpr int STRIDE = WARPS * 32, EACH = (EXPERTS + HAS_GATE + STRIDE - 1) / STRIDE;
  float biases[EACH];

  DEVICE explicit Scorer(const Rule& rule) {
#pragma unroll
    for (int i = 0; i < EACH; i++) biases[i] = rule.bias_of(i * STRIDE + threadIdx.x);
  }

  DEVICE void score(Candidate* candidates, const BlockExchange& exchange) const {
    u32 parts[EACH * SLICES];
    exchange.poll<EACH * SLICES>(parts, [&](int i) {
      const int row = i / SLICES * STRIDE + threadIdx.x;
      return row < EXPERTS + HAS_GATE ? i % SLICES * LOGITS + row : -1;
    });
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const int row = i * STRIDE + threadIdx.x;
      float logit = __uint_as_float(parts[i * SLICES]);
#pragma unroll
      for (int slice = 1; slice < SLICES; slice++)
        logit += __uint_as_float(parts[i * SLICES + slice]);
      if (row < EXPERTS + HAS_GATE) candidates[row] = Candidate::of(logit, biases[i]);
    }
  }
};

// Runs choose_experts for the token, once its candidates are there.
template <typename Enough = Never>
DEVICE void route_token(int& id, float& weight, BlockState& state, const Rule& rule,
                        Enough enough = {}) {
  Candidate own[PER_LANE];
  barrier_wait(&state.has_candidates, 0);
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    const int expert = i * 32 + threadIdx.x % 32;
    own[i] = expert < EXPERTS ? state.candidates[expert] : Candidate::none();
  }
  choose_experts<TOP_K>(id, weight, own, 0, rule, enough);
}

// The token's expert number `choice`. The selection stops as soon as that is known.
DEVICE int chosen_expert(BlockState& state, const Rule& rule, int choice) {
  if constexpr (HASHED) return barrier_wait(&state.has_x, 0), rule.hashed_expert(0, choice);
  int id = -1, expert;
  float weight;
  route_token(id, weight, state, rule, [&](int number, int found) {
    expert = found;
    return number == choice;
  });
  return expert;
}

// The routed warps meet their loader here, and sleep until it has set `BlockState::expert`.
DEVICE void wait_for_expert() { sync_first<(ROUTED_LOADER + 1) * 32>(); }

DEVICE void write_weights(BlockState& state, const Rule& rule, float* weights, float* gate_logit) {
  const int lane = threadIdx.x % 32;
  int id = -1;
  float weight;
  route_token(id, weight, state, rule);
  if (lane < TOP_K) weights[lane] = weight;
  if (HAS_GATE && lane == 0) *gate_logit = state.candidates[HAS_GATE * EXPERTS].score;
}

// Where no SM is left free, a block leaves half its SM's registers to the next kernel.
KERNEL(THREADS, BUSY_BLOCKS == BLOCKS && THREADS <= 512 ? 2 : 1)
moe_single_token(const uint4* x, const int* count, const u8* router, Experts routed, Experts shared,
                 u64* buffer, u32* launches, u32* values, float* weights, u32* shared_values,
                 float* shared_logit, Rule rule, int stages, int shared_stages, int routed_bytes,
                 Prefetch prefetch, int pace) {
  DYNAMIC_SHARED(memory);
  u8* shared_memory = memory + routed_bytes;
  BlockState& state = *(BlockState*)(shared_memory + shared_stages * STEP_BYTES<SHARED_FORMAT>);
  const int warp = warp_index(), tokens = load_fresh(count), choice = blockIdx.x / EXPERT_BLOCKS;
  const bool is_busy = blockIdx.x < BUSY_BLOCKS;
  Ring ring(&state + 1, stages), shared_ring(ring.barriers + 2 * stages, shared_stages);
  if (elect_one())
    for (int i = 0; warp == SHARED_WARP && i < 5; i++)
      barrier_init(&state.has_x + i, i < 3 ? WARPS : 1);
  shared_ring.prepare(1, 1), ring.init(1, WARPS);
  if (!tokens) return pdl_wait();

  if (warp < WARPS) {
    const Scorer scorer(rule);
    pdl_wait(), pdl_release();
#pragma unroll
    for (int i = 0; i < HIDDEN / 8; i += WARPS * 32)
      if (i + threadIdx.x < HIDDEN / 8)
        copy_async_16((uint4*)state.x + i + threadIdx.x, x + i + threadIdx.x);
    if (threadIdx.x == 0) state.launch = load_fresh(launches + blockIdx.x) + 1;
    wait_for_copies();
    warp_arrive(&state.has_x), barrier_wait(&state.has_x, 0);
    const BlockExchange exchange = {buffer, state.launch};
    scorer.score(state.candidates, exchange);
    warp_arrive(&state.has_candidates);
    if (threadIdx.x == 0) launches[blockIdx.x] = exchange.launch;
    if (!is_busy) return;
    wait_for_expert();
    ExpertStream<RoutedTeam>{routed, state.expert, memory, ring}.multiply(
        warp, state.x, state.inner, &state.has_inner, exchange,
        ROUTED_INNER_AT + choice * (WIDTH / 2), values + choice * (HIDDEN / 2));
  } else if (warp == ROUTED_LOADER) {
    publish_logits(state, memory, router, buffer);
    if (!is_busy) return;
    const int expert = chosen_expert(state, rule, choice);
    if (threadIdx.x % 32 == 0) state.expert = expert;
    wait_for_expert();
    ExpertStream<RoutedTeam>{routed, expert, memory, ring}.load(pace);
    barrier_wait(&state.has_inner, 0), prefetch.issue(0, BUSY_BLOCKS);
  } else if (warp == SHARED_LOADER) {
    if (SHARED_WIDTH > 0 && is_busy)
      ExpertStream<SharedTeam>{shared, 0, shared_memory, shared_ring}.load(0);
    if (blockIdx.x == BLOCKS - 1) write_weights(state, rule, weights, shared_logit);
  } else if (SHARED_WIDTH > 0 && is_busy) {
    barrier_wait(&state.has_x, 0);
    ExpertStream<SharedTeam>{shared, 0, shared_memory, shared_ring}.multiply(
        0, state.x, state.shared_inner, &state.has_shared_inner, {buffer, state.launch},
        SHARED_INNER_AT, shared_values);
  }
}
