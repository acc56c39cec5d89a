// A product's items of work, and how blocks share them out.
//
// A block starts with the item of its own index, and then takes the next one that nobody has.
// Fixed shares would not do: a kernel that starts while its predecessor drains gets several blocks
// on the processors that came free first, and none on others.
#pragma once
#include "outputs.cuh"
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
  u32* taken;  // counts items; zero between launches, and not shared with an overlapping one
  int tiles, k, choices;
  // A dense product may have several slices, each with its own row of x and of y for a token. They
  // are either `cuts` of one matrix's columns, or each a matrix of its own.
  int slices, cuts, x_pitch;
  float limit;  // of a gate, and on either side of what it multiplies
  int keep;     // the weights should stay in L2, for other blocks
  // x was complete before the last product let others start. So this one runs beside the kernels
  // before it, and waits for them only at its end. They must not be using y's memory.
  int aside;

  // The experts' first product reads x by token and writes rows sorted by group. Their second
  // reads those, and writes y by slot.
  DEVICE bool gathers() const { return OUTPUT == GATED && (groups || ids); }
  DEVICE bool scatters() const { return OUTPUT != GATED && groups; }
};

// One group of tokens by BLOCK_TILES tiles of 16 rows. No tokens means no more work.
struct __align__(16) Item {
  int expert, first_slot, tokens, first_row, tile, cut;
};

// From the warp that takes items to the rest of its block.
constexpr int QUEUED = 4;
struct Queue {
  Item items[QUEUED];
  u64 barriers[2 * QUEUED];

  template <typename Run>
  DEVICE void follow(Run run) {
    for (Ring ring(barriers, QUEUED);; ring.advance()) {
      ring.wait_full();
      const Item item = items[ring.stage];
      warp_arrive(ring.empty());
      if (!item.tokens) return;
      run(item);
    }
  }

  // `run` gets an item and a function to call shortly before it wants the next.
  template <typename Run>
  DEVICE void lead(const Problem& p, int count, Run run) {
    const int row_blocks = divide_up(p.tiles, BLOCK_TILES) * p.slices, lane = threadIdx.x % 32;
    auto look_up = [&](int group) {
      if (p.groups) return load_fresh(p.groups + group);
      return make_uint4(p.ids ? load_fresh(p.ids + group) : 0, group, 1, group);
    };
    int i = blockIdx.x;
    uint4 listed = look_up(i / row_blocks);
    const int groups = p.groups ? count : p.ids ? count * p.choices : divide_up(count, TOKENS);
    const int total = groups * row_blocks;

    for (Ring ring(barriers, QUEUED);; ring.advance()) {
      Item item = {(int)listed.x, (int)listed.y, (int)listed.z, (int)listed.w,
                   i % row_blocks * BLOCK_TILES};
      if (i >= total) {
        item.tokens = 0;
      } else if (!p.groups && !p.ids) {
        // In bands of 16 groups, so that the blocks running together share both operands in L2.
        const int band = i / (16 * row_blocks) * 16, within = i % (16 * row_blocks);
        const int height = min(16, groups - band), first = (band + within % height) * TOKENS;
        const int block = within / height / p.slices, slice = within / height % p.slices;
        item = {slice / p.cuts,
                0,
                min(TOKENS, count - first),
                first * p.slices + slice,
                block * BLOCK_TILES,
                slice % p.cuts};
      }
      ring.wait_empty();
      __syncwarp();  // or a lane that lags could miss this phase of the barrier
      if (lane == 0) items[ring.stage] = item;
      barrier_arrive(ring.full(), lane == 0);
      if (!item.tokens) return;

      u32 ticket = total;
      run(item, [&] {  // every item draws one ticket, so the last draw wraps the count to zero
        if (lane == 0 && total > gridDim.x) ticket = atomicInc(p.taken, total - 1);
      });
      i = gridDim.x + __shfl_sync(ALL_LANES, ticket, 0);
      if (i < total) listed = look_up(i / row_blocks);
    }
  }
};
