// What the warps of decode.cu share: their items, and the layout of shared memory.
#pragma once
#include "ring.cuh"
#include "rope.cuh"
#include "decode_math.cuh"

// A value warp owns STRIPS strips of 32 dimensions.
constexpr int STRIPS = HEAD_DIM == 256 ? 2 : 1;
constexpr int SCORE_WARPS = 4, VALUE_WARPS = HEAD_DIM / 32 / STRIPS;

// A stage holds a page's keys or its values, in pieces that start in different banks. On an H200,
// two or four pieces copy a fifth faster from L2, but a sixth slower from memory.
constexpr int PIECES = 8;
constexpr int ROW_BYTES = CHUNKS * sizeof(Cached), PIECE_ROWS = PAGE_TOKENS / PIECES;
constexpr int PIECE_BYTES = PIECE_ROWS * ROW_BYTES + 128 / PIECES;
constexpr int STAGE_BYTES = PIECES * PIECE_BYTES;

DEVICE int row_offset(u32 key) {
  return key / PIECE_ROWS * PIECE_BYTES + key % PIECE_ROWS * ROW_BYTES;
}

// What the score warps pass to the value warps for one page.
struct Weights {
  uint4 operands[4][32];  // by slice of 16 keys and by lane: the A operand of the values' mma
  // By query head. `kept` rescales the split's earlier sums. The others are set at a split's last
  // page, if the block merges the splits.
  struct __align__(16) Factors {
    float kept;
    Merge merge;
    float output;
  } factors[16];
};

// This follows the stages in shared memory, and the barriers follow it.
struct Exchange {
  Weights weights[2];
  // By score warp and query head. `tops` has a buffer for even pages and one for odd pages.
  float tops[2][SCORE_WARPS][16], totals[SCORE_WARPS][16];
#if FUSED_ROPE
  uint4 queries[GROUP][CHUNKS + 1 + FP8_CACHE];  // rows are padded, to start in different banks
#endif
};

// Keys and values take turns in one ring of stages. Each kind has barriers of its own, because a
// warp must see every phase of a barrier that it waits for.
struct Pipeline {
  u8* stages;
  Exchange& shared;
  Ring keys, values, weights;

  DEVICE Pipeline(u8* memory, int count)
      : stages(memory),
        shared(*(Exchange*)(memory + count * STAGE_BYTES)),
        keys(&shared + 1, count),
        values(keys.barriers + 2 * count, count),
        weights(keys.barriers + 4 * count, 2) {}

  DEVICE void init() {
    keys.prepare(1, SCORE_WARPS), values.prepare(1, VALUE_WARPS);
    weights.init(SCORE_WARPS, VALUE_WARPS);
  }

  // A 0 that the compiler cannot see.
  DEVICE int unseen_zero() const { return keys.stages >> 31; }

  // `turn` counts keys and values together, over two rounds of the ring.
  DEVICE u8* stage(int turn) const {
    return stages + (turn < keys.stages ? turn : turn - keys.stages) * STAGE_BYTES;
  }
  DEVICE u8* key_stage() const { return stage(2 * keys.stage); }
  DEVICE u8* value_stage() const { return stage(2 * values.stage + 1); }
};

// One KV head's part of a work entry.
struct Item : TokenPart {
  int row, cached_before;
};

// Loads an item's list entry, one word per lane. If every lane loaded all of it, the compiler would
// wait for the load at once, to move it to uniform registers.
constexpr int WORK_WORDS = sizeof(DecodeWork) / 4;
DEVICE int load_entry(const DecodeWork* list, int item) {
  const int word = min((int)threadIdx.x % 32, WORK_WORDS - 1);
  return load_fresh((const int*)(list + item / KV_HEADS) + word);
}

// Calls `run` for each of this block's items, which it loads one early. `entry` is its first entry.
template <typename Run>
DEVICE void for_each_decode_item(const DecodeWork* list, int entries, int entry, Run run) {
  for (int index = blockIdx.x, round = 1; index < entries * KV_HEADS; round++) {
    DecodeWork work;
#pragma unroll
    for (int i = 0; i < WORK_WORDS; i++) ((int*)&work)[i] = __shfl_sync(ALL_LANES, entry, i);
    const Item item = {TokenPart::of(work.tokens[0], work.begin, work.end, index % KV_HEADS),
                       work.row, work.cached_before};
    index = item_in_round(round);
    if (index < entries * KV_HEADS) entry = load_entry(list, index);
    if (item.has_keys()) run(item);
  }
}

// The kernel's arguments that the score warps and the value warps need.
struct Arguments {
  Rope rope;
  const void* images;    // with IMAGE_SLOTS
  const uint4* queries;  // [tokens, HEADS, CHUNKS] after rope, unless FUSED_ROPE
  Partials partials;
  u32* out;
  float scale, value_scale;

  DEVICE int rope_position(const Item& item) const {
#if IMAGE_SLOTS
    return position_after_images((const ImageEntry*)images, item.row, item.position);
#else
    return item.position;
#endif
  }
};
