// Split-K among warps that keeps the order of the sum, for GEMMs with too few rows to fill the GPU.
//
// A single warp spends longer dequantizing a tile's weights than running its chain of mma
// instructions. So TURNS warps dequantize different stages at once, and pass one accumulator from
// each to the next through shared memory. The result has the same bits as a single warp's.
//
// FREE_ORDER gives each warp a sum of its own instead, as ordinary split-K does. That breaks
// exactness, and is only built to measure what exactness costs.
#pragma once
#include "ring.cuh"
#include "weights.cuh"

// The accumulator on its way to each of the warps that share one tile.
struct Handoff {
  float4 sums[TURNS][(TOKENS + 7) / 8][32];
  u64 ready[TURNS];
};

// One of those warps. `turn` is its index among them.
struct SplitKWarp {
  Handoff& handoff;
  int turn, phase = 0;

  template <int WIDTH>
  DEVICE void hand_on(const float* acc) {
    const int next = (turn + 1) % TURNS;
#pragma unroll
    for (int n = 0; n < WIDTH / 8; n++)
      handoff.sums[next][n][threadIdx.x % 32] =
          make_float4(acc[4 * n], acc[4 * n + 1], acc[4 * n + 2], acc[4 * n + 3]);
    barrier_arrive(handoff.ready + next);
  }

  template <int WIDTH>
  DEVICE void receive(float* acc, u32 zero = 0) {
    barrier_wait(handoff.ready + turn, phase ^ zero), phase ^= 1;
#pragma unroll
    for (int n = 0; n < WIDTH / 8; n++) {
      const float4 v = handoff.sums[turn][n][threadIdx.x % 32];
      const float parts[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 4; i++)
        acc[4 * n + i] = FREE_ORDER ? acc[4 * n + i] + parts[i] : parts[i];
    }
  }

  // Accumulates one item; the last warp ends up with the result. The ring's length and k / BLOCK_K
  // are multiples of TURNS, so a stage always belongs to the same warp. `stage_of` returns the
  // current Stage.
  template <int WIDTH, typename StageOf>
  DEVICE void accumulate(float* acc, int k, Ring& ring, StageOf stage_of) {
    constexpr int PIECES = BLOCK_K / 32;
    // The first warp gets zeros, which also tell it that the previous item is finished.
    if (turn == TURNS - 1) hand_on<WIDTH>(acc);
    for (int step = 0; step < k / BLOCK_K; step++, ring.advance()) {
      if (step % TURNS != turn) continue;
      const auto stage = stage_of();
      u32 a[PIECES][2][4], b[PIECES][WIDTH / 8][4];
      u32 decoded = 0;
      ring.wait_full();
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) {
        const Piece raw = stage.weights(piece, 0);
        raw.decode(a[piece][0], 0), raw.decode(a[piece][1], 1);
#pragma unroll
        for (int i = 0; i < 8; i++) decoded ^= a[piece][i / 4][i % 4];
      }
      const bool hands_over = !FREE_ORDER || step + TURNS >= k / BLOCK_K;
      auto load_tokens = [&](int piece) {
#pragma unroll
        for (int n = 0; n < WIDTH / 8; n++) load_matrices(b[piece][n], stage.tokens(piece, n));
      };
      load_tokens(0), load_tokens(1);
      // The wait is made to depend on `decoded`, or the assembler would move the decoding after it.
      if (!FREE_ORDER) receive<WIDTH>(acc, decoded & ring.stages >> 31);
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) {
        if (piece + 2 < PIECES) load_tokens(piece + 2);
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
          for (int n = 0; n < WIDTH / 8; n++)
            mma(acc + 4 * n, a[piece][half], b[piece][n][2 * half], b[piece][n][2 * half + 1]);
      }
      if (FREE_ORDER && hands_over) receive<WIDTH>(acc);
      if (hands_over && step + 1 < k / BLOCK_K) hand_on<WIDTH>(acc);
      ring.release_after(depend_on_sums<WIDTH / 8>(acc));
    }
  }
};
