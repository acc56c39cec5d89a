// Computes an item of at most FEW_TOKENS prompt tokens, to the bits of fp8_many.cuh. Here the
// weights are the tensor cores' A operand, as in gemm.cu, so the time falls with the number of
// tokens. An expert's few generated tokens are multiplied in the same pass.
#pragma once
#include "fp8_stage.cuh"

constexpr int FEW_TOKENS = !WGMMA || GROUP < 128 ? GROUP : ROUTED ? JOINED_PROMPTS : 64;

// Each warp's largest magnitude for each token, on the way to the token's scale.
typedef float Magnitudes[WARPS][JOINED_PROMPTS];

// Writes the item's 128 outputs of each token as a quantized group. All the warps hold some of
// them.
template <int WIDTH>
DEVICE void write_few_quantized(const Problem& p, const Item& item, int warp,
                                float (*sums)[WIDTH / 2], Magnitudes& magnitudes) {
  const int lane = threadIdx.x % 32;
  float v[WIDTH / 4][2];  // by tile, for token i / 2 * 8 + lane % 4 * 2 + i % 2
#pragma unroll
  for (int i = 0; i < WIDTH / 4; i++) {
#pragma unroll
    for (int r = 0; r < TILES; r++) {
      const float* gate = sums[r] + i / 2 * 4 + i % 2;
      v[i][r] = silu_mul<LIMITED>(gate[0], gate[2], p.limit);
    }
    const float largest = lanes_max<4, 32>(fmaxf(fabsf(v[i][0]), fabsf(v[i][1])));
    if (lane < 4) magnitudes[warp][i / 2 * 8 + lane * 2 + i % 2] = largest;
  }
  sync_first<WARPS * 32>();
  float inverses[(WIDTH + 31) / 32];  // lane i has those of tokens i, i + 32 and so on
#pragma unroll
  for (int i = 0; i * 32 < WIDTH; i++) {
    const int token = i * 32 + lane;
    float largest = 0.f;
#pragma unroll
    for (int w = 0; w < WARPS; w++) largest = fmaxf(largest, magnitudes[w][token]);
    const float scale = group_scale(largest);
    u8* row = (u8*)p.y + (size_t)(item.first_row + token) * p.tiles * 16;
    if (warp == 0 && token < item.tokens)
      ((float*)(row + p.tiles * 8))[item.tile / BLOCK_TILES] = scale;
    inverses[i] = 1.f / scale;
  }
  sync_first<WARPS * 32>();
  // The transpose turns two outputs of two tokens into four adjacent outputs of one token.
  auto codes_of = [&](int n) {
    u32 pairs[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const float inverse = __shfl_sync(ALL_LANES, inverses[n / 4], n % 4 * 8 + lane % 4 * 2 + i);
      pairs[i] = to_e4m3x2(v[2 * n + i][0] * inverse, v[2 * n + i][1] * inverse);
    }
    return __byte_perm(transpose_matrix(pairs[0] | pairs[1] << 16), 0, 0x3120);
  };
#pragma unroll
  for (int n = 0; n < WIDTH / 8; n += 2) {
    const u32 first = codes_of(n);
    const uint2 codes = interleave_codes<2>(first, codes_of(n + 1));
    const int token = (n + lane % 4 / 2) * 8 + lane / 4;
    uint2* row = (uint2*)((u8*)p.y + (size_t)(item.first_row + token) * p.tiles * 16);
    if (token < item.tokens) row[item.tile + warp * TILES + lane % 2] = codes;
  }
}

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

// Adds a stage's products with prompt tokens to `sums`. `meanwhile` runs during the first wgmmas.
#if WGMMA
template <int WIDTH, typename Meanwhile>
DEVICE void add_prompts(float (*sums)[WIDTH / 2], const Stage& stage, Meanwhile meanwhile) {
  // A pass is the wgmmas of one block for 64 rows. With two tiles to a warp, one pass takes the top
  // halves of eight tiles and the next their bottom halves, so that a warp's tiles are adjacent.
  constexpr int PASSES = DEPTH * TILES, AT_ONCE = PASSES * WIDTH <= 128 ? PASSES : 128 / WIDTH;
  const u64 x = wgmma_descriptor<GROUP>(stage.x);
  const u64 weights =
      unswizzled_descriptor(stage.piece_of(stage.warp / 4 * 4 * TILES, 0), TILES * PIECE_BYTES / 2);
#pragma unroll
  for (int first = 0; first < PASSES; first += AT_ONCE) {
    float products[AT_ONCE][WIDTH / 2];
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < BLOCK_PIECES * AT_ONCE; i++) {
      const int piece = i / AT_ONCE, pass = first + i % AT_ONCE, block = pass / TILES;
      const int offset = (block * BLOCK_PIECES + piece) * SLAB_BYTES + pass % TILES * 256;
      wgmma_e4m3<WIDTH>(products[i % AT_ONCE], weights + offset / 16,
                        x + block * LINES_BYTES / 16 + 2 * piece, piece);
    }
    wgmma_commit();
    if (first == 0) meanwhile();
    constexpr int BLOCKS = (AT_ONCE + TILES - 1) / TILES;
    float of_tokens[BLOCKS][WIDTH / 4];
    u32 of_weights[BLOCKS];
#pragma unroll
    for (int b = 0; b < BLOCKS; b++) {
      of_weights[b] = stage.scales->tiles[first / TILES + b][stage.warp * TILES];
#pragma unroll
      for (int i = 0; i < WIDTH / 4; i++)
        of_tokens[b][i] =
            stage.scales->tokens[first / TILES + b][i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2];
    }
    wgmma_wait<0>();
#pragma unroll
    for (int pass = 0; pass < AT_ONCE; pass++) {
      pin_all<WIDTH / 2>(products[pass]);
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i++) {
        const int r = TILES == 2 ? i / 2 % 2 : 0,
                  half = TILES == 2 ? (first + pass) % 2 : i / 2 % 2;
        const int b = pass / TILES;
        float& sum = sums[r][i / 4 * 4 + 2 * half + i % 2];
        sum = fmaf(products[pass][i],
                   weight_scale(of_weights[b], half) * of_tokens[b][i / 4 * 2 + i % 2], sum);
        if (AT_ONCE < PASSES) pin(sum);  // the next wgmmas must not start in registers of their own
      }
    }
  }
}
#else
template <int WIDTH, typename Meanwhile>
DEVICE void add_prompts(float (*sums)[WIDTH / 2], const Stage& stage, Meanwhile meanwhile) {
  const int lane = threadIdx.x % 32,
            in_piece = lane / 8 % 2 * 256 + lane / 16 * 128 + lane % 8 * 16;
#pragma unroll
  for (int block = 0; block < DEPTH; block++) {
    u32 a[TILES][BLOCK_PIECES][4];
#pragma unroll
    for (int i = 0; i < TILES * BLOCK_PIECES; i++)
      load_matrices(a[i % TILES][i / TILES], stage.piece_of(stage.warp * TILES + i % TILES,
                                                            block * BLOCK_PIECES + i / TILES) +
                                                 in_piece);
    const u32 of_weights = stage.scales->tiles[block][stage.warp * TILES];
#pragma unroll
    for (int n = 0; n < WIDTH / 8; n++) {
      u32 b[2 * BLOCK_PIECES];
#pragma unroll
      for (int i = 0; i < 2; i++)
        load_matrices(b + 4 * i,
                      stage.x + swizzled<GROUP>(n * 8 + lane % 8, 8 * block + 4 * i + lane / 8));
      const float* of_tokens = stage.scales->tokens[block] + n * 8 + lane % 4 * 2;
#pragma unroll
      for (int r = 0; r < TILES; r++) {
        float products[4] = {};
#pragma unroll
        for (int piece = 0; piece < BLOCK_PIECES; piece++)
          mma_e4m3(products, a[r][piece], b[2 * piece], b[2 * piece + 1]);
#pragma unroll
        for (int i = 0; i < 4; i++)
          sums[r][4 * n + i] = fmaf(products[i], weight_scale(of_weights, i / 2) * of_tokens[i % 2],
                                    sums[r][4 * n + i]);
      }
    }
  }
  meanwhile();
}
#endif

// Adds a stage's products with `tokens` generated tokens, in gemm.cu's order. It uses mma.sync,
// which does not wait for the prompt tokens' wgmmas.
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

// Recurses to the smallest WIDTH that covers the item's `prompts`.
template <int WIDTH, typename StageOf>
DEVICE void multiply_few(const Problem& p, const Item& item, const Item& prompts, int warp,
                         Ring& ring, Magnitudes& magnitudes, StageOf stage_of) {
  if constexpr (WIDTH < FEW_TOKENS)
    if (prompts.tokens > WIDTH)
      return multiply_few<WIDTH + (WIDTH < (ROUTED ? 64 : 32) ? 16 : 32)>(
          p, item, prompts, warp, ring, magnitudes, stage_of);

  constexpr int JOINED = WIDTH > 64 ? 16 : JOINED_GENERATED;  // more leave no room for the prompts
  const int generated = ROUTED ? generated_in(item) : 0;
  Sums<WIDTH> of_prompts;
  Sums<JOINED> of_generated;
  if (prompts.tokens) of_prompts.find_rows(p, prompts);
  if (generated) of_generated.find_rows(p, item);
  for (int column = 0; column < p.k; column += BLOCK_K, ring.advance()) {
    const Stage stage = stage_of();
    ring.wait_full();
    add_prompts<WIDTH>(of_prompts.sums, stage, [&] {
      if (generated) add_generated<JOINED>(of_generated.sums, stage, generated);
    });
    const u32 others = ROUTED ? depend_on_sums<TILES * JOINED / 8>(of_generated.sums[0]) : 0;
    ring.release_after(others |
                       (WGMMA ? 0 : depend_on_sums<TILES * WIDTH / 8>(of_prompts.sums[0])));
  }
  if (generated) of_generated.scale_rows(p, item, warp), of_generated.write(p, item, warp);
  if (!prompts.tokens) return;
  of_prompts.scale_rows(p, prompts, warp);
  if constexpr (QUANTIZES)
    write_few_quantized<WIDTH>(p, prompts, warp, of_prompts.sums, magnitudes);
  else
    of_prompts.write(p, prompts, warp);
}
