// A stage of fp8_gemm.cu: DEPTH blocks of 128 columns of an item's tokens and weights, and their
// scales.
#pragma once
#include "activations.cuh"
#include "group_kinds.cuh"

constexpr int BLOCK_K = DEPTH * SCALE_COLUMNS, BLOCK_PIECES = SCALE_COLUMNS / 32, TURNS = 1;
constexpr int TOKENS = GROUP / 2, TOKEN_STEP = 16;  // of generated tokens
#define FREE_ORDER 0
#define DRAINS (TILES == 2)
#include "multiply.cuh"

constexpr int LINES = ROUTED ? lines_for(GROUP) : GROUP,
              MOST_JOINED = ROUTED ? most_joined(0, GROUP) : 0;
constexpr int LINES_BYTES = LINES * 128, X_BYTES = DEPTH * LINES_BYTES;
constexpr int STAGE_BYTES = X_BYTES + BLOCK_TILES * PIECES * PIECE_BYTES;
// Experts' weights lie as [tile, piece], as in memory, which streams them faster. A wgmma's rows
// must be evenly spaced, so it takes the same half of each tile. Dense weights lie as [piece,
// tile].
constexpr int TILE_PITCH = (ROUTED ? PIECES : 1) * PIECE_BYTES;
constexpr int PIECE_PITCH = (ROUTED ? 1 : BLOCK_TILES) * PIECE_BYTES;
static_assert(!ROUTED || (TILES == 2 && DEPTH == 1), "no such tile for experts");

struct Scales {
  float tokens[DEPTH][GROUP];
  u32 tiles[DEPTH][BLOCK_TILES];
};

// The scale of one half of a tile, from its word of `Scales`. packing.py stores it 2^120 times too
// large. The halves differ only if they are gate and up, and a pair of tiles has the same scales.
DEVICE float weight_scale(u32 both, bool bottom) {
  if (FORMAT != FP8) return 1.f;
  return (OUTPUT == GATED && bottom ? high_bf16(both) : low_bf16(both)) * 0x1p-120f;
}

// Generated tokens lie in slabs of 64 columns and `width` lines. Those that prompt tokens can join
// have the last lines.
DEVICE int first_generated_line(int width) { return width <= MOST_JOINED ? LINES - 2 * width : 0; }

// One warp's view of a stage. Prompt tokens lie as [block, token], and the weights follow them.
struct Stage {
  const u8* x;
  const Scales* scales;
  int warp;

  DEVICE const u8* piece_of(int tile, int piece) const {
    return x + X_BYTES + piece * PIECE_PITCH + tile * TILE_PITCH;
  }

  // These two are for generated tokens, as in gemm.cu.
  DEVICE Piece weights(int piece, int r) const {
    const int tile = warp * TILES + r;
    Piece loaded;
    loaded.load(piece_of(tile, piece), scales->tiles[piece / BLOCK_PIECES] + warp * TILES, piece);
    return loaded;
  }

  template <int WIDTH = TOKENS>
  DEVICE const u8* tokens(int piece, int n) const {
    return x + first_generated_line(WIDTH) * 128 +
           swizzled<WIDTH>(n * 8 + threadIdx.x % 8, piece * 4 + threadIdx.x % 32 / 8);
  }
};

// In lane i: the row of y for the item's token `first` + i, or for its last token if that is
// earlier. The item must have a token.
DEVICE int output_row(const Problem& p, const Item& item, int first) {
  const int token = min(first + (int)threadIdx.x % 32, item.tokens - 1);
  return ROUTED && OUTPUT != GATED ? load_fresh(p.slots + item.first_slot + token)
                                   : item.first_row + token * p.slices;
}

// An item's prompt tokens: its own, or those that have joined its generated ones. `capacity` is
// that of route.cu.
DEVICE Item prompts_of(const Item& item, int capacity) {
  if (item.is_prompt) return item;
  const int tokens = ROUTED ? item.joined : 0;
  return {item.expert, item.first_slot + capacity - tokens, tokens, item.first_row - tokens,
          item.tile};
}

DEVICE int generated_in(const Item& item) { return item.is_prompt ? 0 : item.tokens; }
