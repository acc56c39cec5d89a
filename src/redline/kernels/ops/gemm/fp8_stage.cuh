// A stage of fp8_gemm.cu: 128 columns of an item's tokens and weights, and their scales.
#pragma once
#include "group_kinds.cuh"

constexpr int WARPS = 8, BLOCK_K = 128, TURNS = 1;
// A stage has 128 lines of 128 bytes: one for each prompt token, or two for each generated token.
constexpr int GROUP = PROMPT_GROUP_TOKENS, TOKENS = GENERATED_GROUP_TOKENS, TOKEN_STEP = 16;
#define FREE_ORDER 0
#define DRAINS 1
#include "multiply.cuh"

constexpr int X_BYTES = GROUP * 128, SLAB_BYTES = BLOCK_TILES * PIECE_BYTES;
constexpr int STAGE_BYTES = X_BYTES + PIECES * SLAB_BYTES;

struct Scales {
  float tokens[GROUP];
  u32 tiles[BLOCK_TILES];
};

// The scale of one half of a tile, from its word of `Scales`. packing.py stores it 2^120 times too
// large.
DEVICE float weight_scale(u32 both, bool bottom) {
  return FORMAT == FP8 ? (bottom ? high_bf16(both) : low_bf16(both)) * 0x1p-120f : 1.f;
}

// One warp's view of a stage. The weights follow the tokens, as [piece, tile].
struct Stage {
  const u8* x;
  const Scales* scales;
  int warp;

  DEVICE const u8* piece_of(int tile, int piece) const {
    return x + X_BYTES + piece * SLAB_BYTES + tile * PIECE_BYTES;
  }

  // The wgmma descriptor of the first piece of the tiles from `tile` on.
  DEVICE u64 described(int tile) const {
    return unswizzled_descriptor(piece_of(tile, 0), PIECE_BYTES / 2);
  }

  // multiply.cuh calls these two, for generated tokens.
  DEVICE Piece weights(int piece, int r) const {
    const int tile = warp * TILES + r;
    Piece loaded;
    loaded.load(piece_of(tile, piece), scales->tiles + tile, piece);
    return loaded;
  }

  DEVICE const u8* tokens(int piece, int n) const {
    return x + swizzled<TOKENS>(n * 8 + threadIdx.x % 8, piece * 4 + threadIdx.x % 32 / 8);
  }
};

// In lane i: the row of y for the item's token `first` + i, or for its last token if that is
// earlier.
DEVICE int output_row(const Problem& p, const Item& item, int first) {
  const int token = min(first + (int)threadIdx.x % 32, item.tokens - 1);
  return ROUTED && OUTPUT != GATED ? load_fresh(p.slots + item.first_slot + token)
                                   : item.first_row + token * p.slices;
}

// The prompt tokens that have joined an item of generated ones. `capacity` is that of route.cu. In
// a stage, they have the lines from JOINED_TOKENS on, which the generated tokens leave free.
DEVICE Item joined_prompts(const Item& item, int capacity) {
  const int tokens = item.joined;
  return {item.expert, item.first_slot + capacity - tokens,
          tokens,      item.first_row - tokens,
          item.tile,   0,
          true};
}
