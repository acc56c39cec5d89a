// A whole MoE layer for a single token in one launch: router, routing, experts and shared expert.
// It gives the same bits as gemm.cu and route.cu, which need six launches and leave memory idle
// between each two.
//
// There is one block on each SM. All run at once, and pass results through block_exchange.cuh. Each
// chosen expert is computed by EXPERT_BLOCKS blocks. In every block:
//    - one warp computes some of the router's logits, and selects the experts once it has them all;
//    - WARPS warps then each compute one tile of both of their expert's GEMMs;
//    - one warp computes tiles of the shared expert, whose weights arrive during the routing.
//
//   BLOCKS                       the number of SMs
//   HIDDEN, EXPERTS, TOP_K
//   SLICES                       the router's split-K slices
//   WIDTH, FORMAT                a routed expert's inner width and weight format
//   SHARED_WIDTH, SHARED_FORMAT  the same for the shared expert, where a width of 0 means none;
//                                its gate's logit follows the experts' logits
#define SCORING 0
#define HASHED 0
#include "l2_prefetch.cuh"
#include "select_experts.cuh"
#include "block_exchange.cuh"
#include "epilogue.cuh"
#include "weight_reader.cuh"
#include "ring.cuh"

constexpr int THREADS = (WARPS + 2) * 32, EXPERT_BLOCKS = BLOCKS / TOP_K;
constexpr int LOGITS = (EXPERTS + (SHARED_WIDTH > 0) + 31) / 32 * 32;
// The exchanged words are the logits, then the shared expert's inner activations, and then those of
// each chosen expert.
constexpr int SHARED_INNER_AT = SLICES * LOGITS,
              ROUTED_INNER_AT = SHARED_INNER_AT + SHARED_WIDTH / 2;

// What a block's warps share.
struct __align__(16) BlockState {
  u32 x[HIDDEN / 2], inner[WIDTH / 2], shared_inner[SHARED_WIDTH / 2 + 4];
  float logits[SLICES][LOGITS];
  u64 has_x, has_logits, has_inner;  // barriers at which all WARPS warps arrive
  u64 has_router, has_expert;
  int expert;
  u32 launch;
};

struct Matrix {
  const u8* pieces;
  const uint2* scales;
};

// The weights of the first GEMM (gate with up) and of the second (down).
template <int FORM, int INNER>
struct Experts {
  static constexpr int SCALE_PAIRS = FORM == FP8_CHANNEL ? 8 : 1;  // for each tile
  Matrix up, down;

  static DEVICE int tiles(bool second) { return second ? HIDDEN / 16 : INNER / 8; }

  DEVICE Strip strip(bool second, int expert, int tile, bool wanted = true) const {
    const Matrix matrix = second ? down : up;
    const int steps = (second ? INNER : HIDDEN) / STEP;
    const size_t before = expert * tiles(second) + tile;
    return {matrix.pieces + before * steps * STEP_BYTES<FORM>,
            matrix.scales + before * (FORM == FP8 ? steps : SCALE_PAIRS), tile,
            wanted && tile < tiles(second) ? steps : 0};
  }
};

// The epilogue. The first GEMM publishes its results from word `inner` on, and the second writes
// `y`.
DEVICE void finish(bool second, int tile, const float* c, const BlockExchange& exchange, int inner,
                   u32* y) {
  u32 out[WORDS_OF<PLAIN>];
  if (second)
    finish_outputs<PLAIN>(out, c);
  else
    finish_outputs<GATED>(out, c);
  if (threadIdx.x % 32 >= 4) return;
  if (second)
    store_words<WORDS_OF<PLAIN>>(y + first_word<PLAIN>(tile), out);
  else
    exchange.publish<1>(inner + first_word<GATED>(tile), out);
}

// Computes and publishes this block's tiles of the router's logits. It borrows `memory` from the
// routed experts' stages. Tiles are handed out from the last block down, because the blocks that
// compute no expert are the last ones.
DEVICE void publish_logits(BlockState& state, u8* memory, const u8* router, u64* buffer) {
  constexpr int STEPS = HIDDEN / SLICES / STEP, BYTES = STEPS * STEP_BYTES<BF16>;
#pragma unroll 1
  for (int i = BLOCKS - 1 - blockIdx.x, phase = 0; i < LOGITS / 16 * SLICES;
       i += BLOCKS, phase ^= 1) {
    if (fence_async(), elect_one()) {
      barrier_expect(&state.has_router, BYTES);
      copy_bulk(memory, router + (size_t)i * BYTES, BYTES, &state.has_router, streaming_policy());
    }
    barrier_wait(&state.has_router, phase), barrier_wait(&state.has_x, 0);
    float c[4] = {};
#pragma unroll 1
    for (int step = 0; step < STEPS; step++)
      Step<BF16>(memory + step * STEP_BYTES<BF16>,
                 state.x + (i % SLICES * STEPS + step) * (STEP / 2), nullptr)
          .add_to(c);
    u32 out[WORDS_OF<FLOAT>];
    finish_outputs<FLOAT>(out, c);
    if (threadIdx.x % 32 < 4)
      BlockExchange{buffer, state.launch}.publish<WORDS_OF<FLOAT>>(
          i % SLICES * LOGITS + first_word<FLOAT>(i / SLICES), out);
  }
  fence_async();
}

// Selects experts until this block's own is known. The last block goes on, and writes the weights.
DEVICE void route_token(BlockState& state, int renormalize, float* weights, float* shared_logit) {
  const int lane = threadIdx.x % 32;
  auto logit = [&](int row) {
    float sum = state.logits[0][row];
#pragma unroll
    for (int slice = 1; slice < SLICES; slice++) sum += state.logits[slice][row];
    return sum;
  };
  int id = -1;
  float weight;
  barrier_wait(&state.has_logits, 0);
  const Rule rule = {nullptr, nullptr, nullptr, nullptr, renormalize};
  select_experts<TOP_K>(id, weight, logit, 0, rule, nullptr, [&](int choice, int expert) {
    if (choice != min((int)blockIdx.x / EXPERT_BLOCKS, TOP_K - 1)) return false;
    if (lane == 0) state.expert = expert;
    warp_arrive(&state.has_expert);
    return blockIdx.x < BLOCKS - 1;
  });
  if (blockIdx.x < BLOCKS - 1) return;
  if (lane < TOP_K) weights[lane] = weight;
  if (lane == 0 && SHARED_WIDTH) *shared_logit = logit(EXPERTS);
}

DEVICE void run_routed(BlockState& state, const Experts<FORMAT, WIDTH>& experts, u8* memory,
                       u64* arrived, int stages, const BlockExchange& exchange, u32* values) {
  const int warp = warp_index(), choice = blockIdx.x / EXPERT_BLOCKS, expert = state.expert;
  auto strip_at = [=](int second) {
    const int each = divide_up(experts.tiles(second), EXPERT_BLOCKS);
    return experts.strip(second, expert, blockIdx.x % EXPERT_BLOCKS * each + warp, warp < each);
  };
  WeightReader<FORMAT, decltype(strip_at)> reader = {strip_at, 2, memory, arrived, stages};
  const int inner = ROUTED_INNER_AT + choice * (WIDTH / 2);
  reader.start();
#pragma unroll 1
  for (int second = 0; second < 2; second++) {
    const Strip strip = strip_at(second);
    const uint2 scales = reader.load_scales(strip);
    if (second) {
      exchange.receive<WIDTH / 2, WARPS * 32>(state.inner, inner, threadIdx.x);
      warp_arrive(&state.has_inner), barrier_wait(&state.has_inner, 0);
    }
    if (!strip.steps) continue;
    float c[4];
    reader.multiply(c, second ? state.inner : state.x, scales, strip.steps);
    finish(second, strip.tile, c, exchange, inner, values + choice * (HIDDEN / 2));
  }
}

DEVICE void run_shared(BlockState& state, const Experts<SHARED_FORMAT, SHARED_WIDTH>& experts,
                       u8* memory, u64* arrived, int stages, u64* buffer, u32* values) {
  const int firsts = divide_up(experts.tiles(false), BLOCKS);
  const int strips = firsts + divide_up(experts.tiles(true), BLOCKS);
  auto strip_at = [=](int n) {
    const bool second = n >= firsts;
    return experts.strip(
        second, 0, second ? (n - firsts + 1) * BLOCKS - 1 - blockIdx.x : n * BLOCKS + blockIdx.x);
  };
  WeightReader<SHARED_FORMAT, decltype(strip_at)> reader = {strip_at, strips, memory, arrived,
                                                            stages};
  reader.start();
#pragma unroll 1
  for (int n = 0; n < strips; n++) {
    const Strip strip = strip_at(n);
    const uint2 scales = reader.load_scales(strip);
    barrier_wait(&state.has_x, 0);
    const BlockExchange exchange = {buffer, state.launch};
    if (n == firsts) {
      exchange.receive<SHARED_WIDTH / 2, 32>(state.shared_inner, SHARED_INNER_AT, threadIdx.x % 32);
      __syncwarp();
    }
    if (!strip.steps) continue;
    float c[4];
    reader.multiply(c, n >= firsts ? state.shared_inner : state.x, scales, strip.steps);
    finish(n >= firsts, strip.tile, c, exchange, SHARED_INNER_AT, values);
  }
}

KERNEL(THREADS, 1)
moe_single_token(const uint4* x, const int* count, const u8* router, Experts<FORMAT, WIDTH> routed,
                 Experts<SHARED_FORMAT, SHARED_WIDTH> shared, u64* buffer, u32* launches,
                 u32* values, float* weights, u32* shared_values, float* shared_logit,
                 int renormalize, int stages, int shared_stages, int routed_bytes,
                 Prefetch prefetch) {
  DYNAMIC_SHARED(memory);
  BlockState& state =
      *(BlockState*)(memory + routed_bytes + shared_stages * STEP_BYTES<SHARED_FORMAT>);
  const int warp = warp_index(), tokens = load_fresh(count);
  u64* arrived = (u64*)(&state + 1) + min(warp, WARPS) * stages;
  if (elect_one()) {
    if (warp <= WARPS)
      for (int i = 0; i < (warp < WARPS ? stages : shared_stages); i++)
        barrier_init(arrived + i, 1);
    else
      for (int i = 0; i < 5; i++) barrier_init(&state.has_x + i, i < 3 ? WARPS : 1);
  }
  fence_async(), __syncthreads();
  if (!tokens) return pdl_wait();

  if (warp < WARPS) {
    pdl_wait(), pdl_release();
#pragma unroll
    for (int i = 0; i < HIDDEN / 8; i += WARPS * 32)
      if (i + threadIdx.x < HIDDEN / 8)
        copy_async_16((uint4*)state.x + i + threadIdx.x, x + i + threadIdx.x);
    const u32 launch = threadIdx.x == 0 ? load_fresh(launches + blockIdx.x) + 1 : 0;
    if (threadIdx.x == 0) state.launch = launch;
    wait_for_copies();
    warp_arrive(&state.has_x), barrier_wait(&state.has_x, 0);
    const BlockExchange exchange = {buffer, state.launch};
    exchange.receive<SLICES * LOGITS, WARPS * 32>((u32*)state.logits, 0, threadIdx.x);
    warp_arrive(&state.has_logits), barrier_wait(&state.has_expert, 0);
    u8* mine = memory + warp * stages * STEP_BYTES<FORMAT>;
    if (blockIdx.x < EXPERT_BLOCKS * TOP_K)
      run_routed(state, routed, mine, arrived, stages, exchange, values);
    if (threadIdx.x == 0) launches[blockIdx.x] = launch;
  } else if (warp > WARPS) {
    publish_logits(state, memory, router, buffer);
    route_token(state, renormalize, weights, shared_logit);
    if (blockIdx.x < EXPERT_BLOCKS * TOP_K)
      barrier_wait(&state.has_inner, 0), prefetch.issue(0, EXPERT_BLOCKS * TOP_K);
  } else if constexpr (SHARED_WIDTH > 0) {
    run_shared(state, shared, memory + routed_bytes, arrived, shared_stages, buffer, shared_values);
  }
}
