// A product's items of work, and how blocks share them out.
//
// A block starts with the item of its own index, and then takes the next one that nobody has.
// Fixed shares would not do: a kernel that starts while its predecessor drains gets several blocks
// on the processors that came free first, and none on others.
#pragma once
#include "epilogue.cuh"
#include "ring.cuh"

constexpr int BLOCK_TILES = WARPS * TILES;

struct Problem {
  const u8* weights;
  const u32* scales;
  const u16* x;
  void* y;
  const int* count;  // of groups if there are any, and otherwise of tokens
  // Experts have groups and slots (routing/route.cu), or ids, which make each slot its own group.
  const uint4* groups;
  const int *slots, *ids;
  u32* item_counter;  // counts items; zero between launches, and not shared with an overlapping one
  int tiles, k, choices;
  // A dense product may have several slices, each with its own row of x and of y for a token. They
  // are either `cuts` of one matrix's columns, or each a matrix of its own.
  int slices, k_splits, x_pitch;
  float limit;  // of a gate, and on either side of what it multiplies
  int keep_in_l2;     // the weights should stay in L2, for other blocks
  // x was complete before the last product let others start. So this one runs beside the kernels
  // before it, and waits for them only at its end. They must not be using y's memory.
  int overlapped;

  DEVICE bool routed() const { return groups || ids; }
  DEVICE u32 row_blocks() const { return divide_up(tiles, BLOCK_TILES) * slices; }
  // The experts' first product reads x by token and writes rows sorted by group. Their second
  // reads those, and writes y by slot.
  DEVICE bool gathers() const { return OUTPUT == GATED && routed(); }
  DEVICE bool scatters() const { return OUTPUT != GATED && groups; }
};

// One group of tokens by BLOCK_TILES tiles of 16 rows. No tokens means no more work.
struct __align__(16) Item {
  int expert, first_slot, tokens, first_row, tile, k_split;
};

// What a warp has to read for an item. It is one load, in which four lanes get the group and the
// others the count: a load that is the same for all lanes would be awaited where it stands.
struct Lookup {
  u32 group, block, word;
  const u32* address;

  DEVICE void locate(const Problem& p, u32 item) {
    const int lane = threadIdx.x % 32;
    group = p.routed() ? item / p.row_blocks() : 0, block = item - group * p.row_blocks();
    const u32* entry = p.groups ? (const u32*)(p.groups + group) + lane : (const u32*)p.ids + group;
    address = p.routed() && lane < 4 ? entry : (const u32*)p.count;
  }

  DEVICE void fetch() { word = load_fresh(address); }
  DEVICE int field(int lane) const { return __shfl_sync(ALL_LANES, word, lane); }

  DEVICE Item of_expert(const Problem& p) const {
    const int tile = block * BLOCK_TILES;
    if (p.groups) return {field(0), field(1), field(2), field(3), tile};
    return {field(0), (int)group, 1, (int)group, tile};
  }
};

// A block's first weights wait for this, so a small step divides nothing that it need not.
DEVICE Item dense_item(const Problem& p, u32 block, int count) {
  u32 first = 0, slice = 0, matrix = 0;
  if (count > TOKENS) {
    // In bands of 16 groups, so that the blocks running together share both operands in L2.
    const u32 band = block / (16 * p.row_blocks()) * 16, within = block - band * p.row_blocks();
    const u32 height = min(16, divide_up(count, TOKENS) - (int)band);
    first = (band + within % height) * TOKENS, block = within / height;
  }
  if (p.slices > 1) slice = block % p.slices, block /= p.slices, matrix = slice / p.k_splits;
  return {(int)matrix,
          0,
          min(TOKENS, count - (int)first),
          (int)(first * p.slices + slice),
          (int)block * BLOCK_TILES,
          (int)(slice - matrix * p.k_splits)};
}

// From the warp that takes items to the rest of its block.
constexpr int QUEUED = 4;
struct Queue {
  Item items[QUEUED];
  u64 barriers[2 * QUEUED];

  template <typename Run>
  DEVICE void consume(Run run) {
    for (Ring ring(barriers, QUEUED);; ring.advance()) {
      ring.wait_full();
      const Item item = items[ring.stage];
      warp_arrive(ring.empty());
      if (!item.tokens) return;
      run(item);
    }
  }

  // `next` has been fetched for the block's own item. `run` gets an item and a function to call
  // shortly before it wants the next.
  template <typename Run>
  DEVICE void produce(const Problem& p, Lookup next, Run run) {
    const int lane = threadIdx.x % 32, count = next.field(4);
    const int groups = p.groups ? count : p.ids ? count * p.choices : divide_up(count, TOKENS);
    const int total = groups * p.row_blocks();
    int i = blockIdx.x;
    for (Ring ring(barriers, QUEUED);; ring.advance()) {
      Item item = {};
      if (i < total) item = p.routed() ? next.of_expert(p) : dense_item(p, i, count);
      ring.wait_empty();
      __syncwarp();  // or a lane that lags could miss this phase of the barrier
      if (lane == 0) items[ring.stage] = item;
      barrier_arrive(ring.full(), lane == 0);
      if (!item.tokens) return;

      u32 ticket = total;
      run(item, [&] {  // every item draws one ticket, so the last draw wraps the count to zero
        if (lane == 0 && total > gridDim.x) ticket = atomicInc(p.item_counter, total - 1);
      });
      i = gridDim.x + __shfl_sync(ALL_LANES, ticket, 0);
      if (i < total && p.routed()) next.locate(p, i), next.fetch();
    }
  }
};
