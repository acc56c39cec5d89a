// A whole MoE layer for a single token in one launch: router, routing, experts and shared expert.
// It gives the same bits as gemm.cu and route.cu, which need six launches and leave memory idle
// between each two.
//
// There is one block on each SM. All run at once, and pass results through block_exchange.cuh. Each
// chosen expert is computed by EXPERT_BLOCKS blocks. In every block:
//    - one warp computes some of the router's logits;
//    - one selects the block's expert once all logits are there, and streams its weights;
//    - WARPS warps each compute up to one tile of its first GEMM, and up to DOWNS of its second;
//    - one warp computes tiles of the shared expert, whose weights arrive during the routing.
//
//   BLOCKS                       the number of SMs
//   HIDDEN, EXPERTS, TOP_K
//   SCORING                      see route.cu
//   LIMITED                      whether SwiGLU is clamped
//   SPAN                         see `Pass`
//   SLICES                       the router's split-K slices
//   WIDTH, FORMAT                a routed expert's inner width and weight format
//   SHARED_WIDTH, SHARED_FORMAT  the same for the shared expert, where a width of 0 means none;
//                                under a softmax router, its gate's logit follows the experts'
#define HASHED 0
#include "l2_prefetch.cuh"
#include "select_experts.cuh"
#include "block_exchange.cuh"
#include "epilogue.cuh"
#include "weight_reader.cuh"
#include "ring.cuh"

constexpr int THREADS = (WARPS + 3) * 32, SHARED_WARP = WARPS, ROUTER_WARP = WARPS + 1;
constexpr int EXPERT_BLOCKS = BLOCKS / TOP_K, STAGE_BYTES = WARPS * STEP_BYTES<FORMAT>;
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
  float logits[SLICES][LOGITS], bias[SCORING ? LOGITS : 4];
  u64 has_x, has_logits, has_inner;  // barriers at which all WARPS warps arrive
  u64 has_router, has_published, has_expert;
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
  float limit;  // SwiGLU's clamp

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
DEVICE void finish(bool second, int tile, const float* c, float limit,
                   const BlockExchange& exchange, int inner, u32* y) {
  u32 out[WORDS_OF<PLAIN>];
  if (second)
    finish_outputs<PLAIN>(out, c);
  else
    finish_outputs<GATED, LIMITED>(out, c, limit);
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
    const bool real = i < ROUTER_TILES * SLICES;
    if (fence_async(), real && elect_one()) {
      barrier_expect(&state.has_router, BYTES);
      copy_bulk(memory, router + (size_t)i * BYTES, BYTES, &state.has_router, streaming_policy());
    }
    if (real) barrier_wait(&state.has_router, phase);
    barrier_wait(&state.has_x, 0);
    float c[4] = {};
#pragma unroll 1
    for (int step = 0; step < real * STEPS; step++)
      Step<BF16>(memory + step * STEP_BYTES<BF16>,
                 state.x + (i % SLICES * STEPS + step) * (STEP / 2), nullptr)
          .add_to(c);
    u32 out[WORDS_OF<FLOAT>];
    finish_outputs<FLOAT>(out, c);
    if (threadIdx.x % 32 < 4)
      BlockExchange{buffer, state.launch}.publish<WORDS_OF<FLOAT>>(
          i % SLICES * LOGITS + first_word<FLOAT>(i / SLICES), out);
  }
  release_stage(&state.has_published);
}

// Selects experts until this block's own is known, and returns it. With `weights`, it selects them
// all, and writes their weights.
DEVICE int route_token(BlockState& state, Rule rule, float* weights, float* shared_logit) {
  const int lane = threadIdx.x % 32, own = weights ? -1 : (int)blockIdx.x / EXPERT_BLOCKS;
  auto logit = [&](int row) {
    float sum = state.logits[0][row];
#pragma unroll
    for (int slice = 1; slice < SLICES; slice++) sum += state.logits[slice][row];
    return sum;
  };
  int id = -1, expert;
  float weight;
  barrier_wait(&state.has_logits, 0);
  rule.bias = state.bias;
  select_experts<TOP_K>(id, weight, logit, 0, rule, nullptr, [&](int choice, int found) {
    expert = found;
    return choice == own;
  });
  if (weights && lane < TOP_K) weights[lane] = weight;
  if (weights && lane == 0 && HAS_GATE) *shared_logit = logit(EXPERTS);
  return expert;
}

// Some adjacent tiles of the block's expert, one for each warp. Pass 0 is in the first GEMM, and
// the next DOWNS are in the second. A stage holds `span` steps of each tile.
struct Pass {
  bool second;
  int first_tile, tiles, span;

  DEVICE explicit Pass(int n) : second(n > 0), span(n > 0 ? 1 : SPAN) {
    const int all = Experts<FORMAT, WIDTH>::tiles(second), each = divide_up(all, EXPERT_BLOCKS);
    const int before = max(n - 1, 0) * WARPS;
    first_tile = blockIdx.x % EXPERT_BLOCKS * each + before;
    tiles = max(0, min(WARPS, min(each - before, all - first_tile)));
  }

  DEVICE int steps() const { return (second ? WIDTH : HIDDEN) / STEP; }
  DEVICE int stages() const { return tiles ? steps() / span : 0; }
};

DEVICE void load_routed(const Experts<FORMAT, WIDTH>& experts, int expert, u8* memory, Ring ring) {
  const u64 policy = streaming_policy();
#pragma unroll 1
  for (int n = 0; n <= DOWNS; n++) {
    const Pass pass(n);
    const int bytes = pass.span * STEP_BYTES<FORMAT>, pitch = pass.steps() * STEP_BYTES<FORMAT>;
    const u8* from = experts.strip(pass.second, expert, pass.first_tile).pieces;
#pragma unroll 1
    for (int left = pass.stages(); left > 0; left--, from += bytes, ring.advance()) {
      ring.wait_empty();
      if (elect_one()) {
        u8* to = memory + ring.stage * STAGE_BYTES;
        barrier_expect(ring.full(), pass.tiles * bytes);
#pragma unroll
        for (int i = 0; i < WARPS; i++)
          if (i < pass.tiles)
            copy_bulk(to + i * bytes, from + i * pitch, bytes, ring.full(), policy);
      }
      __syncwarp();
    }
  }
}

DEVICE void run_routed(BlockState& state, const Experts<FORMAT, WIDTH>& experts, const u8* memory,
                       Ring ring, const BlockExchange& exchange, u32* values) {
  const int warp = warp_index(), choice = blockIdx.x / EXPERT_BLOCKS, expert = state.expert;
  const int inner = ROUTED_INNER_AT + choice * (WIDTH / 2);
  auto scales_of = [&](const Pass& pass) {
    const int tile = pass.first_tile + warp;
    return Scales<FORMAT>(experts.strip(pass.second, expert, tile, warp < pass.tiles));
  };
  Scales<FORMAT> next = scales_of(Pass(0));
#pragma unroll 1
  for (int n = 0; n <= DOWNS; n++) {
    const Pass pass(n);
    const Scales<FORMAT> scales = next;
    next = scales_of(Pass(n + 1));
    if (n == 1) {
      exchange.receive<WIDTH / 2, WARPS * 32>(state.inner, inner, threadIdx.x);
      warp_arrive(&state.has_inner), barrier_wait(&state.has_inner, 0);
    }
    const u32* x = pass.second ? state.inner : state.x;
    const int own_span = warp < pass.tiles ? pass.span : 0;
    float c[4] = {};
#pragma unroll 1
    for (int left = pass.stages(), step = 0; left > 0; left--, ring.advance()) {
      const u8* weights = memory + ring.stage * STAGE_BYTES + warp * pass.span * STEP_BYTES<FORMAT>;
      ring.wait_full();
#pragma unroll 1
      for (int i = 0; i < own_span; i++, weights += STEP_BYTES<FORMAT>)
        scales.load_step(weights, x, step++).add_to(c);
      ring.release_after(__float_as_uint(c[0]));
    }
    if (!own_span) continue;
    scales.apply(c);
    finish(pass.second, pass.first_tile + warp, c, experts.limit, exchange, inner,
           values + choice * (HIDDEN / 2));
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
    const Scales<SHARED_FORMAT> scales(strip);
    barrier_wait(&state.has_x, 0);
    const BlockExchange exchange = {buffer, state.launch};
    if (n == firsts) {
      exchange.receive<SHARED_WIDTH / 2, 32>(state.shared_inner, SHARED_INNER_AT, threadIdx.x % 32);
      __syncwarp();
    }
    if (!strip.steps) continue;
    float c[4];
    reader.multiply(c, n >= firsts ? state.shared_inner : state.x, scales, strip.steps);
    finish(n >= firsts, strip.tile, c, experts.limit, exchange, SHARED_INNER_AT, values);
  }
}

KERNEL(THREADS, 1)
moe_single_token(const uint4* x, const int* count, const u8* router, Experts<FORMAT, WIDTH> routed,
                 Experts<SHARED_FORMAT, SHARED_WIDTH> shared, u64* buffer, u32* launches,
                 u32* values, float* weights, u32* shared_values, float* shared_logit,
                 Rule rule, int stages, int shared_stages, int routed_bytes, Prefetch prefetch) {
  DYNAMIC_SHARED(memory);
  BlockState& state =
      *(BlockState*)(memory + routed_bytes + shared_stages * STEP_BYTES<SHARED_FORMAT>);
  const int warp = warp_index(), tokens = load_fresh(count);
  const bool has_expert = blockIdx.x < EXPERT_BLOCKS * TOP_K;
  Ring ring(&state + 1, stages);
  u64* arrived = ring.barriers + 2 * stages;  // the shared expert's
  if (elect_one()) {
    for (int i = 0; warp == SHARED_WARP && i < shared_stages; i++) barrier_init(arrived + i, 1);
    for (int i = 0; warp == ROUTER_WARP && i < 6; i++)
      barrier_init(&state.has_x + i, i < 3 ? WARPS : 1);
  }
  ring.init(1, WARPS);
  if (!tokens) return pdl_wait();

  if (warp < WARPS) {
    for (int i = threadIdx.x; SCORING && i < EXPERTS; i += WARPS * 32) state.bias[i] = rule.bias[i];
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
    warp_arrive(&state.has_logits);
    if (has_expert) {
      barrier_wait(&state.has_expert, 0);
      run_routed(state, routed, memory, ring, exchange, values);
    }
    if (threadIdx.x == 0) launches[blockIdx.x] = launch;
  } else if (warp > SHARED_WARP) {
    // The last block's router warp also writes the weights.
    const bool is_router = warp == ROUTER_WARP;
    if (is_router) publish_logits(state, memory, router, buffer);
    if (is_router ? blockIdx.x < BLOCKS - 1 : !has_expert) return;
    const int expert = route_token(state, rule, is_router ? weights : nullptr, shared_logit);
    if (is_router) return;
    if (threadIdx.x % 32 == 0) state.expert = expert;
    warp_arrive(&state.has_expert), barrier_wait(&state.has_published, 0);
    load_routed(routed, expert, memory, ring);
    barrier_wait(&state.has_inner, 0), prefetch.issue(0, EXPERT_BLOCKS * TOP_K);
  } else if constexpr (SHARED_WIDTH > 0) {
    run_shared(state, shared, memory + routed_bytes, arrived, shared_stages, buffer, shared_values);
  }
}
