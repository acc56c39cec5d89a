// Computes an item of at most 64 prompt tokens, to the bits of fp8_many.cuh. Here the weights are
// the tensor cores' A operand, as in gemm.cu, so the time falls with the number of tokens.
#pragma once
#include "activations.cuh"
#include "fp8_stage.cuh"

constexpr int FEW_TOKENS = 64;

// Each warp's largest magnitude for each token, on the way to the token's scale.
typedef float Magnitudes[WARPS][FEW_TOKENS];

// A warp's r-th tile. One wgmma takes four adjacent tiles.
DEVICE int own_tile(int warp, int r) { return (warp / 4 * TILES + r) * 4 + warp % 4; }

template <int WIDTH>
DEVICE void start_products(float (*products)[WIDTH / 2], const Stage& stage, const u8* tokens) {
#if WGMMA
  const u64 x = wgmma_descriptor<GROUP>(tokens),
            weights = stage.described(stage.warp / 4 * TILES * 4);
  wgmma_begin();
#pragma unroll
  for (int piece = 0; piece < PIECES; piece++)
#pragma unroll
    for (int r = 0; r < TILES; r++)
      wgmma_e4m3<WIDTH>(products[r], weights + (piece * SLAB_BYTES + r * 4 * PIECE_BYTES) / 16,
                        x + 2 * piece, piece);
  wgmma_commit();
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < TILES * WIDTH / 2; i++) products[i / (WIDTH / 2)][i % (WIDTH / 2)] = 0.f;
#pragma unroll
  for (int piece = 0; piece < PIECES; piece += 2) {
    u32 a[TILES][2][4], b[4];
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++)
      load_matrices(a[i / 2][i % 2], stage.piece_of(own_tile(stage.warp, i / 2), piece + i % 2) +
                                         lane / 8 % 2 * 256 + lane / 16 * 128 + lane % 8 * 16);
#pragma unroll
    for (int n = 0; n < WIDTH / 8; n++) {
      load_matrices(b, tokens + swizzled<GROUP>(n * 8 + lane % 8, 2 * piece + lane / 8));
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++)
        mma_e4m3(products[i / 2] + 4 * n, a[i / 2][i % 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
    }
  }
#endif
}

// Writes the item's 128 outputs of each token as a quantized group. All the warps hold some of
// them.
template <int WIDTH>
DEVICE void write_few_quantized(const Problem& p, const Item& item, int warp,
                                float (*sums)[WIDTH / 2], Magnitudes& magnitudes) {
  const int lane = threadIdx.x % 32;
  float v[TILES][WIDTH / 4];  // value i is of token i / 2 * 8 + lane % 4 * 2 + i % 2
#pragma unroll
  for (int i = 0; i < WIDTH / 4; i++) {
    float largest = 0.f;
#pragma unroll
    for (int r = 0; r < TILES; r++) {
      const float* gate = sums[r] + i / 2 * 4 + i % 2;
      largest = fmaxf(largest, fabsf(v[r][i] = silu_mul<LIMITED>(gate[0], gate[2], p.limit)));
    }
    largest = lanes_max<4, 32>(largest);
    if (lane < 4) magnitudes[warp][i / 2 * 8 + lane * 2 + i % 2] = largest;
  }
  sync_first<WARPS * 32>();
  float inverses[(WIDTH + 31) / 32];  // lane i has those of tokens i and i + 32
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
#pragma unroll
  for (int n = 0; n < WIDTH / 8; n++) {
    const float even = __shfl_sync(ALL_LANES, inverses[n / 4], n % 4 * 8 + lane % 4 * 2);
    const float odd = __shfl_sync(ALL_LANES, inverses[n / 4], n % 4 * 8 + lane % 4 * 2 + 1);
    u8* row = (u8*)p.y + (size_t)(item.first_row + n * 8 + lane / 4) * p.tiles * 16;
#pragma unroll
    for (int r = 0; r < TILES; r++) {
      // The transpose turns one output of two tokens into two outputs of one token.
      const u32 codes = to_e4m3x2(v[r][2 * n] * even, v[r][2 * n + 1] * odd);
      const u32 pair = __byte_perm(transpose_matrix(__byte_perm(codes, 0, 0x4140)), 0, 0x4420);
      const int tile = item.tile + own_tile(warp, r);
      if (n * 8 + lane / 4 < item.tokens)
        *(u16*)(row + tile / 2 * 16 + pair_offset(lane % 4 * 2 + tile % 2)) = pair;
    }
  }
}

// A warp's sums for an item's prompt tokens, of which there are at most WIDTH.
template <int WIDTH>
struct FewSums {
  int rows[(WIDTH + 31) / 32];
  float sums[TILES][WIDTH / 2] = {};

  DEVICE FewSums(const Problem& p, const Item& item) {
#pragma unroll
    for (int i = 0; i * 32 < WIDTH; i++) rows[i] = output_row(p, item, i * 32);
  }

  DEVICE void add(const Stage& stage, int first_line) {
    const int lane = threadIdx.x % 32;
    float products[TILES][WIDTH / 2], of_tokens[WIDTH / 4], of_weights[TILES][2];
    start_products<WIDTH>(products, stage, stage.x + first_line * 128);
#pragma unroll
    for (int i = 0; i < WIDTH / 4; i++)
      of_tokens[i] = stage.scales->tokens[i / 2 * 8 + lane % 4 * 2 + i % 2];
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++)
      of_weights[i / 2][i % 2] =
          weight_scale(stage.scales->tiles[own_tile(stage.warp, i / 2)], i % 2);
    pin_all<WIDTH / 4>(of_tokens);
#if WGMMA
    wgmma_wait<0>();
#pragma unroll
    for (int r = 0; r < TILES; r++) pin_all<WIDTH / 2>(products[r]);
#endif
#pragma unroll
    for (int r = 0; r < TILES; r++)
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i++)
        sums[r][i] = fmaf(products[r][i], of_weights[r][i / 2 % 2] * of_tokens[i / 4 * 2 + i % 2],
                          sums[r][i]);
  }

  DEVICE void write(const Problem& p, const Item& item, int warp, Magnitudes& magnitudes) {
    const int lane = threadIdx.x % 32;
    if constexpr (FORMAT == FP8_CHANNEL) {
#pragma unroll
      for (int r = 0; r < TILES; r++) {
        const int tile = item.expert * p.tiles + min(item.tile + own_tile(warp, r), p.tiles - 1);
        const uint2 scales = load_fresh((const uint2*)p.scales + 8 * tile + lane / 4);
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++)
          sums[r][i] *= __uint_as_float(i / 2 % 2 ? scales.y : scales.x);
      }
    }
    if constexpr (QUANTIZES) return write_few_quantized<WIDTH>(p, item, warp, sums, magnitudes);
    constexpr int WORDS = WORDS_OF<OUTPUT>;
#pragma unroll
    for (int n = 0; n < WIDTH / 8; n++) {
      const size_t row = __shfl_sync(ALL_LANES, rows[n / 4], n % 4 * 8 + lane / 4);
#pragma unroll
      for (int r = 0; r < TILES; r++) {
        const int tile = item.tile + own_tile(warp, r);
        u32 out[WORDS];
        finish_outputs<OUTPUT, LIMITED>(out, sums[r] + 4 * n, p.limit);
        if (n * 8 + lane / 4 < item.tokens && tile < p.tiles)
          store_words<WORDS>((u32*)p.y + row * (p.tiles * 4 * WORDS) + first_word<OUTPUT>(tile),
                             out);
      }
    }
  }
};

// Recurses to the smallest WIDTH that covers the item's tokens.
template <int WIDTH, typename StageOf>
DEVICE void multiply_few(const Problem& p, const Item& item, int warp, Ring& ring,
                         Magnitudes& magnitudes, StageOf stage_of) {
  if constexpr (WIDTH < FEW_TOKENS)
    if (item.tokens > WIDTH)
      return multiply_few<2 * WIDTH>(p, item, warp, ring, magnitudes, stage_of);

  FewSums<WIDTH> few(p, item);
  for (int column = 0; column < p.k; column += BLOCK_K, ring.advance()) {
    ring.wait_full();
    few.add(stage_of(), 0);
    if constexpr (WGMMA)
      warp_arrive(ring.empty());
    else
      release_stage(ring.empty());
  }
  few.write(p, item, warp, magnitudes);
}

// The same for an item of generated tokens that `prompts` have joined.
template <int WIDTH, typename StageOf>
DEVICE void multiply_joined(const Problem& p, const Item& item, const Item& prompts, int warp,
                            Ring& ring, Magnitudes& magnitudes, StageOf stage_of) {
  if constexpr (WIDTH < JOINED_TOKENS)
    if (max(item.tokens, prompts.tokens) > WIDTH)
      return multiply_joined<2 * WIDTH>(p, item, prompts, warp, ring, magnitudes, stage_of);

  FewSums<WIDTH> few(p, prompts);
  auto add = [&](const Stage& stage) { few.add(stage, JOINED_TOKENS); };
  multiply_at<WIDTH>(p, item, warp, ring, nullptr, stage_of, add);
  few.write(p, prompts, warp, magnitudes);
}
