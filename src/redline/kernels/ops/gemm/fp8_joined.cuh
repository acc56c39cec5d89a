// The few generated tokens of an expert, which are multiplied in one pass with its prompt tokens.
#pragma once
#include "fp8_stage.cuh"

// A warp's sums for at most WIDTH tokens of one kind.
template <int WIDTH>
struct Sums {
  int rows[(WIDTH + 31) / 32];
  float sums[TILES][WIDTH / 2] = {};

  DEVICE void find_rows(const Problem& p, const Item& item) {
#pragma unroll
    for (int i = 0; i * 32 < WIDTH; i++) rows[i] = output_row(p, item, i * 32);
  }

  DEVICE void scale_rows(const Problem& p, const Item& item, int warp) {
    RowScales scales;
    scales.load(p, item, item.tile + warp * TILES), scales.apply<WIDTH>(sums);
  }

  DEVICE void write(const Problem& p, const Item& item, int warp) {
    const int tile = item.tile + warp * TILES;
    if (tile < p.tiles) write_sums<WIDTH>(p, item, tile, rows, sums);
  }
};

// Adds a stage's products with `tokens` generated tokens, in gemm.cu's order. It uses mma.sync,
// because a kernel may have only a few widths of wgmma with weights in registers.
template <int MOST, int WIDTH = 8>
DEVICE void add_generated(float (*sums)[MOST / 2], const Stage& stage, int tokens) {
  if constexpr (WIDTH < MOST)
    if (tokens > WIDTH) return add_generated<MOST, 2 * WIDTH>(sums, stage, tokens);

  Piece pieces[PIECES][TILES];
  u32 b[PIECES][WIDTH / 8][4];
  auto load = [&](int piece) {
#pragma unroll
    for (int r = 0; r < TILES; r++) pieces[piece][r] = stage.weights(piece, r);
    load_matrices(b[piece][0], stage.tokens<WIDTH>(piece, 0));
  };
  load(0);
#pragma unroll
  for (int piece = 0; piece < PIECES; piece++) {
    if (piece + 1 < PIECES) load(piece + 1);
#pragma unroll
    for (int n = 1; n < WIDTH / 8; n++) load_matrices(b[piece][n], stage.tokens<WIDTH>(piece, n));
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
      const int half = i / TILES, r = i % TILES;
      u32 a[4];
      pieces[piece][r].decode(a, half);
#pragma unroll
      for (int n = 0; n < WIDTH / 8; n++)
        mma(sums[r] + 4 * n, a, b[piece][n][2 * half], b[piece][n][2 * half + 1]);
    }
  }
}

// Runs through an item of at most MOST generated tokens, and writes their output. `add_prompts`
// gets each stage, and returns a word for `Ring::release_after`.
//
// Both warp groups take the kinds in the same order, because an mma.sync waits for the other
// group's wgmmas.
template <int MOST, typename StageOf, typename AddPrompts>
DEVICE void multiply_joined(const Problem& p, const Item& item, int warp, Ring& ring,
                            StageOf stage_of, AddPrompts add_prompts) {
  const int tokens = ROUTED ? generated_in(item) : 0;
  Sums<MOST> generated;
  if (tokens) generated.find_rows(p, item);
  for (int column = 0; column < p.k; column += BLOCK_K, ring.advance()) {
    const Stage stage = stage_of();
    ring.wait_full();
    const u32 read = add_prompts(stage);
    if (tokens) add_generated<MOST>(generated.sums, stage, tokens);
    ring.release_after(read | (ROUTED ? depend_on_sums<TILES * MOST / 8>(generated.sums[0]) : 0));
  }
  if (tokens) generated.scale_rows(p, item, warp), generated.write(p, item, warp);
}
