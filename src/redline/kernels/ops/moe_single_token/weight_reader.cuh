// Multiplies one token by strips of weights, and has a reader with which a warp streams its own.
//
//   STEP  the columns in a stage: whole INT4 groups, and 256 with block FP8
#pragma once
#include "weights.cuh"

template <int FORM>
constexpr int STEP_BYTES = STEP / 32 * PIECE_BYTES_OF<FORM>;

// The mma operands for STEP columns: a tile's weights, and eight copies of the token.
template <int FORM>
struct Step {
  static constexpr int PIECES = STEP / 32;
  PieceOf<FORM> pieces[PIECES];
  u32 b[PIECES][4], loaded = 0;

  // Only FP8 reads `scales`.
  DEVICE Step(const u8* weights, const u32* x, const u32* scales) {
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
      pieces[i].load(weights + i * PIECE_BYTES_OF<FORM>, scales + i / 4, i);
      load_matrices(b[i], x + i * 16 + threadIdx.x % 32 / 8 * 4);
      loaded |= pieces[i].loaded();
    }
  }

  DEVICE void add_to(float* c) const {
#pragma unroll
    for (int i = 0; i < 2 * PIECES; i++) {
      u32 a[4];
      pieces[i / 2].decode(a, i % 2);
      mma(c, a, b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
    }
  }
};

// The weights of one 16-row tile. `steps` is 0 if the tile does not exist.
struct Strip {
  const u8* pieces;
  const uint2* scales;
  int tile, steps;
};

// A strip's scales. In FP8, lane i has those of step i.
template <int FORM>
struct Scales {
  uint2 pair = {};

  DEVICE explicit Scales(const Strip& strip) {
    const int lane = threadIdx.x % 32;
    const int index = FORM == FP8_CHANNEL ? lane / 4 : FORM == FP8 ? min(lane, strip.steps - 1) : 0;
    if (FORM != BF16 && strip.steps) pair = load_fresh(strip.scales + index);
  }

  // Loads the strip's step number `i`, whose weights are at `weights`.
  DEVICE Step<FORM> load_step(const u8* weights, const u32* x, int i) const {
    u32 blocks[2] = {};
    if constexpr (FORM == FP8)
      blocks[0] = __shfl_sync(ALL_LANES, pair.x, i), blocks[1] = __shfl_sync(ALL_LANES, pair.y, i);
    return Step<FORM>(weights, x + i * (STEP / 2), blocks);
  }

  DEVICE void apply(float* c) const {
    if constexpr (SCALES_SUMS<FORM>) {
      const float top = __uint_as_float(pair.x), bottom = __uint_as_float(pair.y);
      c[0] *= top, c[1] *= top, c[2] *= bottom, c[3] *= bottom;
    }
  }
};

// `strip_at` gives the warp's n-th strip, for n below `strips`. A stage holds one step.
template <int FORM, typename StripAt>
struct WeightReader {
  static constexpr int BYTES = STEP_BYTES<FORM>;
  StripAt strip_at;
  int strips;
  u8* memory;
  u64* arrived;
  int stages;
  int stage = 0, phase = 0;
  const u8* wanted = nullptr;  // the next step to request; `left` steps remain in its strip
  int left = 0, next_strip = 0;

  // Requests the next step into `stage`. `result` must depend on all reads of the stage's old
  // contents.
  DEVICE void request(int stage, u32 result) {
    while (!left && next_strip < strips) {
      const Strip strip = strip_at(next_strip++);
      wanted = strip.pieces, left = strip.steps;
    }
    u64* barrier = after_result(arrived + stage, result, stages >> 31);
    if (!left) return;
    if (elect_one()) {
      barrier_expect(barrier, BYTES);
      copy_bulk(memory + stage * BYTES, wanted, BYTES, barrier, streaming_policy());
    }
    wanted += BYTES, left--;
  }

  DEVICE void start() {
#pragma unroll 1
    for (int i = 0; i < stages; i++) request(i, 0);
  }

  // Multiplies `x` by the next strip. Call it once for each strip, in order.
  DEVICE void multiply(float* c, const u32* x, const Scales<FORM>& scales, int steps) {
    c[0] = c[1] = c[2] = c[3] = 0.f;
#pragma unroll 1
    for (int i = 0; i < steps; i++) {
      barrier_wait(arrived + stage, phase);
      const Step<FORM> step = scales.load_step(memory + stage * BYTES, x, i);
      // Requesting before the mmas also keeps the assembler from delaying each load until just
      // before its use.
      if (FORM != BF16) request(stage, step.loaded);
      step.add_to(c);
      if (FORM == BF16) request(stage, __float_as_uint(c[0]));
      if (++stage == stages) stage = 0, phase ^= 1;
    }
    scales.apply(c);
  }
};
