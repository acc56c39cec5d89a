// Multiplies one token by a strip of weights in shared memory. A strip is the weights of one tile.
//
//   STEP  the fewest columns in a stage: whole INT4 groups, and 256 with block FP8
#pragma once
#include "weights.cuh"

template <int FORM>
constexpr int STEP_BYTES = STEP / 32 * PIECE_BYTES_OF<FORM>;

// A strip's scales. In FP8, lane i has those of step i.
template <int FORM>
struct Scales {
  uint2 pair = {};

  DEVICE void load(const uint2* strip, int steps) {
    const int lane = threadIdx.x % 32;
    const int index = FORM == FP8_CHANNEL ? lane / 4 : FORM == FP8 ? min(lane, steps - 1) : 0;
    if (FORM != BF16) pair = load_fresh(strip + index);
  }

  DEVICE void apply(float* c) const {
    if constexpr (SCALES_SUMS<FORM>) {
      const float top = __uint_as_float(pair.x), bottom = __uint_as_float(pair.y);
      c[0] *= top, c[1] *= top, c[2] *= bottom, c[3] *= bottom;
    }
  }
};

// Adds a strip's step number `step`, whose weights are at `weights`, times the token `x` to `c`.
// All eight columns of the mma's B operand are that token.
template <int FORM>
DEVICE void add_step(float* c, const u8* weights, const u32* x, const Scales<FORM>& scales,
                     int step) {
  constexpr int PIECES = STEP / 32;
  u32 blocks[2] = {};
  if constexpr (FORM == FP8) {
    blocks[0] = __shfl_sync(ALL_LANES, scales.pair.x, step);
    blocks[1] = __shfl_sync(ALL_LANES, scales.pair.y, step);
  }
  PieceOf<FORM> pieces[PIECES];
#pragma unroll
  for (int i = 0; i < PIECES; i++)
    pieces[i].load(weights + i * PIECE_BYTES_OF<FORM>, blocks + i / 4 % 2, i);
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    u32 a[4], b[4];
    load_matrices(b, x + (step * PIECES + i) * 16 + threadIdx.x % 32 / 8 * 4);
#pragma unroll
    for (int half = 0; half < 2; half++)
      pieces[i].decode(a, half), mma(c, a, b[2 * half], b[2 * half + 1]);
  }
}
