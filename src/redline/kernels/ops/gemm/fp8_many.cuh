// On Hopper, computes an item of up to 128 prompt tokens. They are the tensor cores' A operand, so
// a warp has 16 of them, and a lane needs the scales of only two.
#pragma once
#include "fp8_joined.cuh"
#include "token_rows.cuh"

static_assert(WARPS == 8 && DEPTH == 1, "no such item");

DEVICE float token_scale(const Stage& stage, int second) {
  return stage.scales->tokens[0][stage.warp * 16 + threadIdx.x % 32 / 4 + 8 * second];
}

// What a lane needs of a stage's scales. They are read a stage early, because the assembler would
// put the wait for a later read between two wgmmas.
struct LaneScales {
  // So many tiles share their scales. In a dense layer, the matrix may change at every pair.
  static constexpr int SPAN = OUTPUT == GATED ? BLOCK_TILES : ROUTED ? 8 : 2;
  float tokens[2];
  u32 tiles[BLOCK_TILES / SPAN];

  DEVICE LaneScales(const Stage& stage) : tokens{token_scale(stage, 0), token_scale(stage, 1)} {
#pragma unroll
    for (int i = 0; i < BLOCK_TILES / SPAN; i++) tiles[i] = stage.scales->tiles[0][i * SPAN];
  }

  DEVICE u32 of_tile(int tile) const { return tiles[tile / SPAN]; }
};

DEVICE u64 token_descriptor(const Stage& stage) {
  return wgmma_descriptor<GROUP>(stage.x + stage.warp / 4 * 64 * 128);
}

DEVICE u64 weight_descriptor(const Stage& stage) {
  return unswizzled_descriptor(stage.piece_of(0, 0), ROUTED ? TILE_PITCH : PIECE_BYTES / 2);
}

// Adds a stage's products with 128 rows of weights to `sums`: with eight tiles, or with one half of
// an expert's sixteen. While one warp group scales its products, the other has the tensor cores.
// `meanwhile` runs during the wgmmas, and `after` as soon as they have read the stage.
template <int PASS, typename Meanwhile, typename After>
DEVICE void add_products(float* sums, u64 x, u64 weights, const LaneScales& scales,
                         Meanwhile meanwhile, After after) {
  constexpr int FIRST = ROUTED ? PASS * PIECE_BYTES / 2 : PASS * 8 * PIECE_BYTES;
  float products[64];
  wgmma_begin();
#pragma unroll
  for (int piece = 0; piece < PIECES; piece++)
    wgmma_e4m3<128>(products, x + 2 * piece, weights + (FIRST + piece * PIECE_PITCH) / 16, piece);
  wgmma_commit();

  // Each eight rows have a factor for each of the lane's tokens. Most of them are the same, and the
  // compiler keeps only the distinct ones.
  auto tile_of = [](int eight) { return ROUTED ? eight : PASS * 8 + eight / 2; };
  auto half_of = [](int eight) { return ROUTED ? PASS : eight % 2; };
  float factors[16][2];
#pragma unroll
  for (int i = 0; i < 32; i++)
    factors[i / 2][i % 2] =
        weight_scale(scales.of_tile(tile_of(i / 2)), half_of(i / 2)) * scales.tokens[i % 2];
  meanwhile();
  wgmma_wait<0>();
  pin_all<64>(products);
  after();
#pragma unroll
  for (int i = 0; i < 64; i++) {
    float& sum = sums[8 * tile_of(i / 4) + 4 * half_of(i / 4) + i % 4];
    sum = fmaf(products[i], factors[i / 4][i / 2 % 2], sum);
    pin(sum);  // the next wgmma must not start early, in registers of its own
  }
}

template <typename StageOf>
DEVICE void accumulate_many(float* sums, int k, Ring& ring, StageOf stage_of) {
  const Stage first = stage_of();
  const u64 first_x = token_descriptor(first), first_weights = weight_descriptor(first);
  u32 x_low = first_x, weights_low = first_weights;  // only the descriptors' low words change
  ring.wait_full();
  LaneScales coming(first);
  for (int left = k / BLOCK_K; left > 0; left--) {
    const Ring current = ring;
    const LaneScales scales = coming;
    const u64 x = first_x >> 32 << 32 | x_low, weights = first_weights >> 32 << 32 | weights_low;
    if constexpr (TILES == 2) add_products<0>(sums, x, weights, scales, [] {}, [] {});
    // The step to the next stage is hidden behind the last wgmmas. After the item's last stage, it
    // waits for nothing and reads scales that are not used.
    auto next = [&] {
      ring.advance();
      const int skip = (ring.stage ? 1 : 1 - STAGES) * (STAGE_BYTES / 16);
      x_low += skip, weights_low += skip;
      barrier_wait(left > 1 ? ring.full() : current.full(), left > 1 ? ring.phase : current.phase);
      coming = LaneScales(stage_of());
    };
    auto release = [&] { barrier_arrive(current.empty(), threadIdx.x % 32 == 0); };
    add_products<TILES - 1>(sums, x, weights, scales, next, release);
  }
}

// Writes the item's 128 outputs of one of the lane's tokens as a quantized group. `row` may be
// null.
DEVICE void write_quantized(u8* row, const float* sums, int second, const Problem& p, int tile) {
  const int lane = threadIdx.x % 32;
  float v[2 * BLOCK_TILES], largest = 0.f;
#pragma unroll
  for (int i = 0; i < BLOCK_TILES; i++) {
    finish_tile(v + 2 * i, sums, i, second, p.limit);
    largest = fmaxf(largest, fmaxf(fabsf(v[2 * i]), fabsf(v[2 * i + 1])));
  }
  const float scale = group_scale(lanes_max<1, 4>(largest)), inverse = 1.f / scale;
#pragma unroll
  for (int i = 0; i < BLOCK_TILES; i += 4) {
    const uint2 codes =
        interleave_codes<2>(to_codes(v + 2 * i, inverse), to_codes(v + 2 * i + 4, inverse));
    if (row) ((uint2*)row)[tile + i + lane % 4] = codes;
  }
  if (row && lane % 4 == 0) ((float*)(row + p.tiles * 8))[tile / BLOCK_TILES] = scale;
}

// `item` has the prompt tokens of `whole`.
template <typename StageOf>
DEVICE void multiply_many(const Problem& p, const Item& whole, const Item& item, int warp,
                          Ring& ring, StageOf stage_of) {
  // Rows that come from memory are requested now. The others need no register meanwhile.
  constexpr bool SCATTERS = ROUTED && OUTPUT != GATED;
  const int lane = threadIdx.x % 32;
  int row = SCATTERS ? output_row(p, item, warp * 16) : 0;
  float sums[8 * BLOCK_TILES] = {};
  if (!ROUTED || whole.is_prompt) {
    accumulate_many(sums, p.k, ring, stage_of);
  } else if constexpr (ROUTED) {
    multiply_joined<most_joined(GROUP, GROUP)>(
        p, whole, warp, ring, stage_of, [&](const Stage& stage) {
          const LaneScales scales(stage);
          const u64 x = token_descriptor(stage), weights = weight_descriptor(stage);
          add_products<0>(sums, x, weights, scales, [] {}, [] {});
          add_products<1>(sums, x, weights, scales, [] {}, [] {});
          return 0;
        });
  }
  if constexpr (FORMAT == FP8_CHANNEL) {
#pragma unroll
    for (int tile = 0; tile < BLOCK_TILES; tile++) {
      float scales[4];  // of the lane's two rows, each in the top and the bottom half
      const size_t index = item.expert * p.tiles + min(item.tile + tile, p.tiles - 1);
      load_floats<4>(scales, (const float*)p.scales + index * 16 + lane % 4 * 4);
#pragma unroll
      for (int i = 0; i < 8; i++) sums[8 * tile + i] *= scales[i % 2 * 2 + i / 4];
    }
  }
  if (!SCATTERS) row = output_row(p, item, warp * 16);
  u8* rows[2];
#pragma unroll
  for (int second = 0; second < 2; second++) {
    const int token = lane / 4 + 8 * second;
    const size_t offset = (size_t)__shfl_sync(ALL_LANES, row, token) * (p.tiles / 2 * PAIR_BYTES);
    rows[second] = warp * 16 + token < item.tokens ? (u8*)p.y + offset : nullptr;
    if constexpr (QUANTIZES) write_quantized(rows[second], sums, second, p, item.tile);
  }
  if constexpr (!QUANTIZES) write_rows<BLOCK_TILES / 2>(rows, sums, item.tile, p.tiles, p.limit);
}
