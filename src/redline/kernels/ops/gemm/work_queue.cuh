// A GEMM's work items, and the dynamic scheduler that hands them to blocks.
//
// A block starts with the item of its own index, and then takes the next unclaimed one. A static
// schedule would be uneven: a kernel that starts while its predecessor drains gets several blocks
// on the SMs that came free first, and none on others.
#pragma once
#include "bands.cuh"
#include "epilogue.cuh"
#include "ring.cuh"

constexpr int BLOCK_TILES = WARPS * TILES;

// The arguments of one GEMM.
struct Problem {
  const u8* weights;
  const u32* scales;
  const u16* x;
  void* y;
  const int* count;  // the number of groups if `groups` is given, and otherwise of tokens
  // Experts come with `groups` and `slots` (see route.cu). With very few tokens they come with only
  // `ids`, and each slot is a group of its own.
  const uint4* groups;
  const int *slots, *ids;
  u32* item_counter;  // zero between launches; GEMMs that overlap must not share one
  int tiles, k, choices;
  // A dense GEMM may have several slices. For each slice, a token has its own row of x and of y.
  // The slices are either `k_splits` ranges of one matrix's columns (split-K), or separate matrices
  // (a batched GEMM).
  int slices, k_splits, x_pitch;
  float limit;     // SwiGLU's clamp: gate <= limit, and |up| <= limit
  int keep_in_l2;  // whether other blocks will read the same weights
  // Whether x is settled (see common.cuh). The GEMM then runs beside the kernels before it, and
  // waits for them only at its end. Those kernels must not be using y's memory.
  int overlapped;

  DEVICE bool routed() const { return groups || ids; }
  DEVICE u32 row_blocks() const { return divide_up(tiles, BLOCK_TILES) * slices; }
  // The experts' first GEMM gathers x by token, and writes rows sorted by group. Their second GEMM
  // reads those rows, and scatters y by slot.
  DEVICE bool gathers() const { return OUTPUT == GATED && routed(); }
  DEVICE bool scatters() const { return OUTPUT != GATED && groups; }
};

// A unit of work: one group of tokens times BLOCK_TILES tiles of 16 rows. An item without tokens
// tells the block to stop.
struct __align__(16) Item {
  int expert, first_slot, tokens, first_row, tile, k_split;
  int is_prompt, joined;  // only in fp8_gemm.cu; see group_kinds.cuh
};

// Loads the description of an item. It is one load per warp, in which four lanes get the group's
// words and the others get the count. If all lanes loaded the same address, the compiler would wait
// for the result at once.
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

// Finds item number `block` of a dense GEMM. A block cannot request its first weights until this
// returns, so small steps skip the divisions that they do not need.
DEVICE Item dense_item(const Problem& p, u32 block, int count) {
  u32 first = 0, slice = 0, matrix = 0;
  if (count > TOKENS) {
    const auto [group, row_block] = in_bands(block, divide_up(count, TOKENS), p.row_blocks());
    first = group * TOKENS, block = row_block;
  }
  if (p.slices > 1) slice = block % p.slices, block /= p.slices, matrix = slice / p.k_splits;
  return {(int)matrix,
          0,
          min(TOKENS, count - (int)first),
          (int)(first * p.slices + slice),
          (int)block * BLOCK_TILES,
          (int)(slice - matrix * p.k_splits)};
}

// Passes items from the warp that claims them (`produce`) to the block's other warps (`consume`).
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

  // Claims items until all `total` are taken. `item_at` describes one, and `look_up` starts the loads
  // for that, except for the block's first item. `run` gets each item, and a function that it must
  // call shortly before it is done, to claim the next one.
  template <typename LookUp, typename ItemAt, typename Run>
  DEVICE void deal(const Problem& p, int total, LookUp look_up, ItemAt item_at, Run run) {
    const int lane = threadIdx.x % 32;
    int i = blockIdx.x;
    for (Ring ring(barriers, QUEUED);; ring.advance()) {
      Item item = {};
      if (i < total) item = item_at(i);
      ring.wait_empty();
      __syncwarp();  // otherwise a lagging lane could miss this phase of the barrier
      if (lane == 0) items[ring.stage] = item;
      barrier_arrive(ring.full(), lane == 0);
      if (!item.tokens) return;

      u32 ticket = total;
      run(item, [&] {  // every item takes one ticket, so the last ticket wraps the counter to zero
        if (lane == 0 && total > gridDim.x) ticket = atomicInc(p.item_counter, total - 1);
      });
      i = gridDim.x + __shfl_sync(ALL_LANES, ticket, 0);
      if (i < total) look_up(i);
    }
  }

  // Deals the items of gemm.cu. `next` must already be fetched for the block's first item.
  template <typename Run>
  DEVICE void produce(const Problem& p, Lookup next, Run run) {
    const int count = next.field(4);
    const int groups = p.groups ? count : p.ids ? count * p.choices : divide_up(count, TOKENS);
    auto look_up = [&](int i) {
      if (p.routed()) next.locate(p, i), next.fetch();
    };
    auto item_at = [&](int i) { return p.routed() ? next.of_expert(p) : dense_item(p, i, count); };
    deal(p, groups * p.row_blocks(), look_up, item_at, run);
  }
};
