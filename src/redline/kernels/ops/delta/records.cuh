// What prepare.cu hands to scan.cu, in the layout in which the tensor cores read it.
//
// A slab has a row of 64 bf16 for each token of the step. A chunk's rows are swizzled as in
// ring.cuh, so scan.cu copies them to shared memory unchanged. A head has these slabs:
//
//   key head    the keys' first half, the queries' first half, and then the second half of each
//   value head  the two halves of the values, the token's row of T, and its row of P
//   end         only with CHANNEL_DECAY: the two halves of the keys, decayed to the chunk's end
//
// With CHANNEL_DECAY, a key head's queries and keys are decayed from the chunk's start.
#pragma once
#include "ring.cuh"
#include "state.cuh"

constexpr int CHUNK_TOKENS = 64, ROW_BYTES = 128, SLAB_BYTES = CHUNK_TOKENS * ROW_BYTES;
constexpr int HEAD_SLABS = 4, T_SLAB = 2, P_SLAB = 3, END_SLABS = 2;
// A key head's slabs are one matrix with a chunk's keys above its queries.
constexpr int KEY_ROWS = 2 * CHUNK_TOKENS;

// The factors by which a head's state decays in a chunk.
struct Decays {
#if CHANNEL_DECAY
  float channels[DIM];  // over the whole chunk
#else
  float until[CHUNK_TOKENS];  // from the chunk's start to a token
  float after[CHUNK_TOKENS];  // from a token to the chunk's end
#endif
};

struct Records {
  u8* slabs;
  Decays* decays;  // [chunks][VALUE_HEADS]
  int capacity;    // rows in a slab

  DEVICE u8* row(int slab, int token) const {
    return slabs + ((size_t)slab * capacity + token) * ROW_BYTES;
  }

  // The first slab of each kind.
  DEVICE static int keys(int key_head) { return key_head * HEAD_SLABS; }
  DEVICE static int values(int head) { return (KEY_HEADS + head) * HEAD_SLABS; }
  DEVICE static int ends(int head) { return values(VALUE_HEADS) + head * END_SLABS; }
};

// Converts the sums of a 16 x 16 tile to an mma's A operand.
DEVICE void to_operand(u32* a, const float* sums) {
#pragma unroll
  for (int i = 0; i < 4; i++) a[i] = to_bf16x2(sums[2 * i], sums[2 * i + 1]);
}

// sums += a b for 16 x 16 tiles, where `b` is two of an mma's B operands.
DEVICE void mma_tile(float* sums, const u32* a, const u32* b) {
  mma(sums, a, b[0], b[1]), mma(sums + 4, a, b[2], b[3]);
}

// The row and the column of one of this lane's eight sums in a 16 x 16 tile.
DEVICE int tile_row(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
DEVICE int tile_column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
