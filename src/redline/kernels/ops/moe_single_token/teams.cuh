// The warps of a block that compute its tiles of one expert, and the warp that loads their weights.
// moe_single_token.cu describes the defines.
#pragma once
#include "block_exchange.cuh"
#include "epilogue.cuh"
#include "l2_prefetch.cuh"
#include "ring.cuh"
#include "strips.cuh"

// The blocks after the busy ones end early, and leave their SMs to the next kernel.
constexpr int EXPERT_BLOCKS = BLOCKS / TOP_K, BUSY_BLOCKS = EXPERT_BLOCKS * TOP_K;

struct Matrix {
  const u8* pieces;
  const uint2* scales;
};

// The weights of the first GEMM (gate with up) and of the second (down).
struct Experts {
  Matrix up, down;
  float limit;  // SwiGLU's clamp
};

// Some adjacent tiles of the first or the second GEMM, one for each warp. A stage holds `span`
// steps of each tile.
struct Pass {
  bool second;
  int first_tile, tiles, span;
};

// A chosen expert is shared among EXPERT_BLOCKS blocks, which each take adjacent tiles.
struct RoutedTeam {
  static constexpr int FORM = FORMAT, INNER = WIDTH, SIZE = WARPS, FIRSTS = 1, SECONDS = DOWNS;

  static DEVICE Pass pass(int n) {
    const int all = n ? HIDDEN / 16 : INNER / 8, each = divide_up(all, EXPERT_BLOCKS);
    const int before = max(n - 1, 0) * SIZE, first = blockIdx.x % EXPERT_BLOCKS * each + before;
    return {n > 0, first, max(0, min(SIZE, min(each - before, all - first))), n ? 1 : SPAN};
  }
};

// The shared expert's tiles are dealt to the busy blocks: the first GEMM's upwards, and the
// second's downwards.
struct SharedTeam {
  static constexpr int FORM = SHARED_FORMAT, INNER = SHARED_WIDTH, SIZE = 1;
  static constexpr int FIRSTS = (INNER / 8 + BUSY_BLOCKS - 1) / BUSY_BLOCKS;
  static constexpr int SECONDS = (HIDDEN / 16 + BUSY_BLOCKS - 1) / BUSY_BLOCKS;

  static DEVICE Pass pass(int n) {
    const bool second = n >= FIRSTS;
    const int tile =
        second ? (n - FIRSTS + 1) * BUSY_BLOCKS - 1 - blockIdx.x : n * BUSY_BLOCKS + blockIdx.x;
    return {second, tile, tile < (second ? HIDDEN / 16 : INNER / 8), 1};
  }
};

// A team's view of one expert, and of the ring through which its weights arrive.
template <typename Team>
struct ExpertStream {
  static constexpr int FORM = Team::FORM, BYTES = STEP_BYTES<FORM>;
  static constexpr int PASSES = Team::FIRSTS + Team::SECONDS;
  const Experts& experts;
  int expert;
  u8* memory;
  Ring ring;

  static DEVICE int steps(const Pass& pass) { return (pass.second ? Team::INNER : HIDDEN) / STEP; }
  DEVICE u8* stage() const { return memory + ring.stage * (Team::SIZE * BYTES); }

  // The index of the pass's first strip among those of all experts.
  DEVICE size_t first_strip(const Pass& pass) const {
    return expert * (pass.second ? HIDDEN / 16 : Team::INNER / 8) + pass.first_tile;
  }

  // The loading warp's whole work. At the memory's `pace`, every block gets its first stage before
  // any gets its later ones.
  DEVICE void load(int pace) {
    Pacer pacer = {pace};
    const u64 policy = streaming_policy();
#pragma unroll 1
    for (int n = 0; n < PASSES; n++) {
      const Pass pass = Team::pass(n);
      const int bytes = pass.span * BYTES, pitch = steps(pass) * BYTES;
      const u8* from = (pass.second ? experts.down : experts.up).pieces + first_strip(pass) * pitch;
#pragma unroll 1
      for (int done = 0; pass.tiles && done < pitch; done += bytes, ring.advance()) {
        ring.wait_empty();
        if (elect_one()) {
          pacer.spend(pass.tiles * bytes);
          barrier_expect(ring.full(), pass.tiles * bytes);
#pragma unroll
          for (int i = 0; i < Team::SIZE; i++)
            if (i < pass.tiles)
              copy_bulk(stage() + i * bytes, from + i * pitch + done, bytes, ring.full(), policy);
        }
        __syncwarp();
      }
    }
  }

  DEVICE Scales<FORM> scales_of(int n, int warp) const {
    const Pass pass = Team::pass(n);
    const int pairs = FORM == FP8 ? steps(pass) : FORM == FP8_CHANNEL ? 8 : 1;  // for each tile
    const uint2* all = (pass.second ? experts.down : experts.up).scales;
    Scales<FORM> scales;
    if (warp < pass.tiles) scales.load(all + (first_strip(pass) + warp) * pairs, steps(pass));
    return scales;
  }

  // The whole work of the team's warp number `warp`. The first GEMM's results are exchanged from
  // word `first_inner` on, and collected in `inner`. The second GEMM writes `y`.
  DEVICE void multiply(int warp, const u32* x, u32* inner, u64* has_inner,
                       const BlockExchange& exchange, int first_inner, u32* y) {
    const int lane = threadIdx.x % 32;
    Scales<FORM> next = scales_of(0, warp);
#pragma unroll 1
    for (int n = 0; n < PASSES; n++) {
      const Pass pass = Team::pass(n);
      const Scales<FORM> scales = next;
      next = scales_of(n + 1, warp);
      if (n == Team::FIRSTS) {
        // Warps without a tile sleep here. Polling would slow those that have one.
        if constexpr (Team::SIZE > 1) sync_first<Team::SIZE * 32>();
        exchange.receive<Team::INNER / 2, Team::SIZE * 32>(inner, first_inner, warp * 32 + lane);
        warp_arrive(has_inner), barrier_wait(has_inner, 0);
      }
      const int own_span = warp < pass.tiles ? pass.span : 0;
      float c[4] = {};
#pragma unroll 1
      for (int first = 0; pass.tiles && first < steps(pass); first += pass.span, ring.advance()) {
        const u8* weights = stage() + warp * pass.span * BYTES;
        ring.wait_full();
#pragma unroll 1
        for (int step = first; step < first + own_span; step++, weights += BYTES)
          add_step(c, weights, pass.second ? inner : x, scales, step);
        ring.release_after(__float_as_uint(c[0]));
      }
      if (!own_span) continue;
      const int tile = pass.first_tile + warp;
      u32 out[WORDS_OF<PLAIN>];
      scales.apply(c);
      if (pass.second) {
        finish_outputs<PLAIN>(out, c);
        if (lane < 4) store_words<WORDS_OF<PLAIN>>(y + first_word<PLAIN>(tile), out);
      } else {
        finish_outputs<GATED, LIMITED>(out, c, experts.limit);
        if (lane < 4) exchange.publish<1>(first_inner + first_word<GATED>(tile), out);
      }
    }
  }
};
