// Computes an item of at most FEW_TOKENS prompt tokens, to the bits of fp8_many.cuh. Here the
// weights are the tensor cores' A operand, as in gemm.cu, so the time falls with the number of
// tokens.
#pragma once
#include "fp8_joined.cuh"

constexpr int FEW_TOKENS = GROUP < 128 ? GROUP : FEW_PROMPTS;

// Each warp's largest magnitude for each token, on the way to the token's scale.
typedef float Magnitudes[WARPS][FEW_TOKENS];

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

// Adds a stage's products with prompt tokens to `sums`.
#if WGMMA
template <int WIDTH>
DEVICE void add_few(float (*sums)[WIDTH / 2], const Stage& stage) {
  // A pass is the wgmmas of one block for 64 rows. With two tiles to a warp, one pass takes the top
  // halves of eight tiles and the next their bottom halves, so that a warp's tiles are adjacent.
  constexpr int PASSES = DEPTH * TILES;
  static_assert(PASSES <= 2, "too many products");
  const u64 x = wgmma_descriptor<GROUP>(stage.x);
  const u64 weights = unswizzled_descriptor(stage.piece_of(stage.warp / 4 * 4 * TILES, 0),
                                            TILES == 2 ? TILE_PITCH : PIECE_BYTES / 2);
  float products[PASSES][WIDTH / 2], of_tokens[DEPTH][WIDTH / 4];
  u32 of_weights[DEPTH];
  wgmma_begin();
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int block = pass / TILES;
#pragma unroll
    for (int piece = 0; piece < BLOCK_PIECES; piece++) {
      const int offset = (block * BLOCK_PIECES + piece) * PIECE_PITCH + pass % TILES * 256;
      wgmma_e4m3<WIDTH>(products[pass], weights + offset / 16,
                        x + block * LINES_BYTES / 16 + 2 * piece, piece);
    }
    wgmma_commit();
  }
#pragma unroll
  for (int block = 0; block < DEPTH; block++) {
    of_weights[block] = stage.scales->tiles[block][stage.warp * TILES];
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i++)
      of_tokens[block][i] = stage.scales->tokens[block][i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2];
  }
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    pass < PASSES - 1 ? wgmma_wait<1>() : wgmma_wait<0>();
    pin_all<WIDTH / 2>(products[pass]);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i++) {
      const int r = TILES == 2 ? i / 2 % 2 : 0, half = TILES == 2 ? pass : i / 2 % 2;
      const float factor =
          weight_scale(of_weights[pass / TILES], half) * of_tokens[pass / TILES][i / 4 * 2 + i % 2];
      float& sum = sums[r][i / 4 * 4 + 2 * half + i % 2];
      sum = fmaf(products[pass][i], factor, sum);
      pin(sum);
    }
  }
}
#else
template <int WIDTH>
DEVICE void add_few(float (*sums)[WIDTH / 2], const Stage& stage) {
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
}
#endif

// Recurses to the smallest WIDTH that covers the item's `prompts`.
template <int WIDTH, typename StageOf>
DEVICE void multiply_few(const Problem& p, const Item& item, const Item& prompts, int warp,
                         Ring& ring, Magnitudes& magnitudes, StageOf stage_of) {
  if constexpr (WIDTH < FEW_TOKENS)
    if (prompts.tokens > WIDTH)
      return multiply_few<WIDTH + (WIDTH < (ROUTED ? 64 : 32) ? 16 : 32)>(
          p, item, prompts, warp, ring, magnitudes, stage_of);

  Sums<WIDTH> of_prompts;
  if (prompts.tokens) of_prompts.find_rows(p, prompts);
  multiply_joined<most_joined(WIDTH, GROUP)>(
      p, item, warp, ring, stage_of, [&](const Stage& stage) {
        if (WIDTH > 16 || !ROUTED || prompts.tokens) add_few<WIDTH>(of_prompts.sums, stage);
        return WGMMA ? 0 : depend_on_sums<TILES * WIDTH / 8>(of_prompts.sums[0]);
      });
  if (!prompts.tokens) return;
  of_prompts.scale_rows(p, prompts, warp);
  if constexpr (QUANTIZES)
    write_few_quantized<WIDTH>(p, prompts, warp, of_prompts.sums, magnitudes);
  else
    of_prompts.write(p, prompts, warp);
}
