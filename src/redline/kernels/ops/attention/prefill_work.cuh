// How prefill.cu divides its work among blocks.
//
// An item is up to 128 query rows that share a KV head: a few adjacent tokens, each with all the
// query heads of that group. A unit is one split of an item's keys. Blocks draw units from a
// counter, all first splits before all second ones, so those that run together share their keys in
// L2. A unit waits only for an earlier one, which some running block has drawn.
//
// An item with several splits needs a slot for its sums. There is one slot for each block, and
// there are more for SHARED_ENTRIES entries of the list. If those are too few, the first items are
// drawn whole, and use their block's slot. The rest then still suffice to even out the blocks'
// loads.
#pragma once
#include "cache.cuh"
#include "ring.cuh"

constexpr int WARPS = 8, ROWS = WARPS * 16, LOADERS = 128, THREADS = WARPS * 32 + LOADERS;
constexpr int GROUP = HEADS / KV_HEADS;
static_assert(SPLIT_KEYS % KEYS == 0);

// An entry of the work list, which is sorted by falling position. It has an item for each KV head.
struct __align__(16) Work {
  int token, row, position, tokens;  // `token` and `position` belong to the item's first token
};

struct Unit : Work {
  int kv_head, slot;
  int split;  // -1 when no unit is left

  DEVICE int first_key() const { return split * SPLIT_KEYS; }
  DEVICE int end_key() const { return min(first_key() + SPLIT_KEYS, position + tokens); }
  DEVICE bool is_last() const { return end_key() == position + tokens; }

  // The index of a query row in [step's tokens * HEADS]. Unused rows repeat the last token.
  DEVICE u32 head_of(int query_row) const {
    return (token + min(query_row / GROUP, tokens - 1)) * HEADS + kv_head * GROUP +
           query_row % GROUP;
  }
};

// What one thread of a block needs to draw its units. The counter is 0 between launches.
struct UnitSource {
  const Work* list;
  int* counter;
  int whole;         // the entries before this one are drawn whole
  int end;           // the entries from this one on have no keys in `split`
  int split;         // the split of the last ticket
  int ticket_shift;  // a ticket of that split, less the index of its item
  Unit last;

  DEVICE void init(const Work* work_list, int entries, int* ticket_counter) {
    list = work_list, counter = ticket_counter, end = entries;
    split = ticket_shift = 0, last.slot = gridDim.x;
    whole = end > SHARED_ENTRIES ? max(0, count_reaching(1) - SHARED_ENTRIES) : 0;
  }

  // How many of the entries before `end` may have keys in a split.
  DEVICE int count_reaching(int later_split) const {
    auto reaches = [&](int entry) {
      return load_fresh(&list[entry].position) + ROWS / GROUP > later_split * SPLIT_KEYS;
    };
    if (reaches(end - 1)) return end;
    int low = 0, high = reaches(0) ? end - 1 : 0;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (reaches(middle))
        low = middle + 1;
      else
        high = middle;
    }
    return low;
  }

  // Puts the block's next unit into `last`.
  DEVICE void draw() {
    if (last.slot < gridDim.x && !last.is_last()) return void(last.split++);
    do {
      const int ticket = atomicAdd(counter, 1);
      while (end > whole && ticket - ticket_shift >= end * KV_HEADS) {
        ticket_shift += (end - whole) * KV_HEADS;
        end = max(whole, count_reaching(++split));
      }
      const int item = ticket - ticket_shift, shared_item = item - whole * KV_HEADS;
      if (end == whole) {
        if (shared_item == gridDim.x - 1) *counter = 0;  // every block draws one ticket too many
        last.split = -1;
        return;
      }
      const int slot = shared_item < 0 ? blockIdx.x : gridDim.x + shared_item;
      last = {load_record(list + item / KV_HEADS), item % KV_HEADS, slot, split};
    } while (last.first_key() >= last.end_key());
  }
};

// Hands units from that thread to all the block's warps.
struct UnitQueue {
  static constexpr int DEPTH = 2;
  Unit units[DEPTH];
  UnitSource source;
  u64 barriers[2 * DEPTH];

  // Calls `run` with each of this block's units. One thread of the block passes true for `draws`.
  template <typename Run>
  DEVICE void for_each(bool draws, Run run) {
    for (Ring ring(barriers, DEPTH);; ring.advance()) {
      if (draws) {
        source.draw();
        ring.wait_empty();
        units[ring.stage] = source.last;
        barrier_arrive(ring.full());
      }
      __syncwarp();
      ring.wait_full();
      const Unit& unit = units[ring.stage];
      if (uniform(unit.split) < 0) return;
      run(unit);
      warp_arrive(ring.empty());
    }
  }
};
