// y = x Wᵀ for dense bf16 weights and many tokens, on Hopper. It gives the bits of gemm.cu, because
// each output is again one fp32 accumulator that takes the groups of 16 columns in ascending order.
//
// A block multiplies 128 tokens by `width` rows of weights, and wgmma reads both from shared
// memory. L2 cannot feed such blocks at the tensor cores' rate. So two blocks form a cluster whose
// items have the same weights or the same tokens, and each copies half of those into both.
//
//   OUTPUT, LIMITED  as in gemm.cu
#include "bands.cuh"
#include "ptx_tma.cuh"
#include "ring.cuh"
#include "token_rows.cuh"
#include "wgmma.cuh"

constexpr int GROUP = 128, BLOCK_K = 64, X_BYTES = GROUP * BLOCK_K * 2;
constexpr int NARROWEST = 64, WIDTHS = 7;  // in steps of 32
constexpr int WORKERS = 8, MAX_STAGES = 8;

struct Maps {
  TensorMap x;                // boxes of half a group by BLOCK_K columns
  TensorMap weights[WIDTHS];  // boxes of one piece from each of half an item's tiles
};

// How the GEMM is divided. Only the device knows the number of tokens, so each warp works this out.
struct Plan {
  int width;
  bool shares_weights;
  u32 groups, row_blocks;  // in units of a cluster's two items

  DEVICE Plan(int option, int count, int tiles, int slices)
      : width(NARROWEST + option / 2 * 32), shares_weights(option % 2) {
    groups = divide_up(count, shares_weights ? 2 * GROUP : GROUP);
    row_blocks = divide_up(tiles * 16, shares_weights ? width : 2 * width) * slices;
  }

  DEVICE u32 total() const { return groups * row_blocks; }

  // An estimate in units of 64 cycles. A stage takes the longer of its times in the tensor cores
  // and in shared memory. Bytes from L2 cost power, and so a little time too.
  DEVICE u32 cost(int k) const {
    const int bytes = shares_weights ? X_BYTES + 64 * width : X_BYTES / 2 + 128 * width;
    const int stage = max(4 * width, 2 * width + 280) + bytes / 1024;
    return divide_up(total(), gridDim.x / 2) * ((k / BLOCK_K * stage + 400 + 4 * width) / 64);
  }
};

DEVICE Plan best_plan(int count, int tiles, int k, int slices) {
  const int option = min((int)threadIdx.x % 32, 2 * WIDTHS - 1);
  const u32 cost = Plan(option, count, tiles, slices).cost(k);
  return Plan(__reduce_min_sync(ALL_LANES, cost * 16 + option) % 16, count, tiles, slices);
}

// The second item of a cluster may lie past the last token or tile. It is computed and not written.
struct Item {
  int token, tile, slice;
};

// A cluster starts with the items of its own index. Its first block then claims the next unclaimed
// ones, and posts their number here in both blocks. A static schedule would wait for clusters that
// start late, as they do beside an all-reduce.
struct Schedule {
  // No warp is further ahead of another than the ring has stages, so a slot is long read when it is
  // written again.
  static constexpr int SLOTS = 2 * MAX_STAGES;
  u64 posted[SLOTS];
  u32 numbers[SLOTS];

  // Calls `run` with each item of this block, and with the slot for the number of the next.
  template <typename Run>
  DEVICE void each_item(const Plan& plan, int slices, Run run) {
    for (u32 i = blockIdx.x / 2, done = 0; i < plan.total(); done++) {
      const uint2 place = in_bands(i, plan.groups, plan.row_blocks, plan.shares_weights ? 8 : 16);
      int group = place.x, block = place.y / slices;
      if (plan.shares_weights)
        group = 2 * group + blockIdx.x % 2;
      else
        block = 2 * block + blockIdx.x % 2;
      run(Item{group * GROUP, block * plan.width / 16, (int)(place.y % slices)}, done % SLOTS);
      if (plan.total() <= gridDim.x / 2) return;
      barrier_wait(posted + done % SLOTS, done / SLOTS % 2);
      i = __shfl_sync(ALL_LANES, numbers[done % SLOTS], 0);
    }
  }
};

// Copies both halves of an operand, or this block's half into both blocks.
DEVICE void copy_operand(u8* to, int half_bytes, const TensorMap& map, int column, int row,
                         int half_rows, bool shared, u64* barrier) {
  if (shared) return copy_boxes_to_pair(to, half_bytes, &map, column, row, half_rows, barrier);
  copy_box(to, &map, column, row, barrier);
  copy_box(to + half_bytes, &map, column, row + half_rows, barrier);
}

// Both blocks' loaders write into a stage, so both must hear that it is free.
DEVICE void release_in_pair(u64* empty, bool condition) {
  barrier_arrive_in_pair(empty, threadIdx.x % 2, condition && threadIdx.x % 32 < 2);
}

// The loop of the two warp groups that multiply. Each takes half of an item's tokens.
template <int WIDTH>
DEVICE void multiply(const Plan& plan, Schedule& schedule, Ring ring, const u8* stages, u8* y,
                     int count, int tiles, int k, int slices, float limit) {
  if constexpr (WIDTH < NARROWEST + 32 * (WIDTHS - 1))
    if (plan.width > WIDTH)
      return multiply<WIDTH + 32>(plan, schedule, ring, stages, y, count, tiles, k, slices, limit);

  const int warp = warp_index();
  schedule.each_item(plan, slices, [&](const Item& item, int) {
    float sums[WIDTH / 2];
    u64* previous = ring.empty();
    for (int column = 0; column < k; column += BLOCK_K, ring.advance()) {
      const u8* stage = stages + ring.stage * (X_BYTES + WIDTH * BLOCK_K * 2);
      const u64 x = wgmma_descriptor<GROUP>(stage + warp / 4 * X_BYTES / 2);
      const u64 weights = unswizzled_descriptor(stage + X_BYTES, 512);
      ring.wait_full();
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < BLOCK_K / 16; i++)
        wgmma_shared<WIDTH>(sums, x + 2 * i, weights + i / 2 * WIDTH * 4 + i % 2 * 16, i || column);
      wgmma_commit();
      wgmma_wait<1>();
      release_in_pair(previous, column > 0);
      previous = ring.empty();
    }
    wgmma_wait<0>();
    pin_all<WIDTH / 2>(sums);
    release_in_pair(previous, true);

    u8* rows[2];
#pragma unroll
    for (int second = 0; second < 2; second++) {
      const size_t token = item.token + warp * 16 + threadIdx.x % 32 / 4 + 8 * second;
      rows[second] =
          token < count ? y + (token * slices + item.slice) * (tiles / 2 * PAIR_BYTES) : nullptr;
    }
    write_rows<WIDTH / 32>(rows, sums, item.tile, tiles, limit);
  });
}

// `slices`, `k_splits` and `x_pitch` are those of `Problem` in work_queue.cuh.
PAIRED_KERNEL((WORKERS + 4) * 32)
wide_gemm(GRID_CONSTANT Maps maps, u8* y, const int* token_count, u32* item_counter, int tiles,
          int k, int slices, int k_splits, int x_pitch, float limit, int overlapped,
          int ring_bytes) {
  DYNAMIC_SHARED(stages);
  const int warp = warp_index(), count = __shfl_sync(ALL_LANES, load_fresh(token_count), 0);
  const Plan plan = best_plan(count, tiles, k, slices);
  const int w_bytes = plan.width * BLOCK_K * 2, stage_bytes = X_BYTES + w_bytes;
  Schedule& schedule = *(Schedule*)(stages + ring_bytes);
  if (threadIdx.x < Schedule::SLOTS) barrier_init(schedule.posted + threadIdx.x, 1);
  Ring ring(&schedule + 1, min(MAX_STAGES, ring_bytes / stage_bytes));
  ring.prepare(2, 2 * WORKERS);
  fence_async(), sync_pair();

  if (warp >= WORKERS) {
    shrink_registers<40>();
    const bool claims =
        warp == WORKERS + 1 && threadIdx.x % 32 == 0 && plan.total() > gridDim.x / 2;
    auto load = [&](int bytes, auto copy) {
      schedule.each_item(plan, slices, [&](const Item& item, int slot) {
        u32 ticket = 0;
        for (int column = 0; column < k; column += BLOCK_K, ring.advance()) {
          // Every item takes one ticket, so the last ticket wraps the counter to zero.
          if (claims && blockIdx.x % 2 == 0 && column == max(0, k - 3 * BLOCK_K))
            ticket = atomicInc(item_counter, plan.total() - 1);
          ring.wait_empty();
          if (elect_one())
            barrier_expect(ring.full(), bytes),
                copy(item, column, stages + ring.stage * stage_bytes);
          __syncwarp();
        }
        if (claims)
          post_to_pair(schedule.numbers + slot, schedule.posted + slot, gridDim.x / 2 + ticket);
        __syncwarp();
      });
    };
    if (warp == WORKERS) {  // the weights start while the previous kernel still runs
      const TensorMap& map = maps.weights[(plan.width - NARROWEST) / 32];
      load(w_bytes, [&](const Item& item, int column, u8* stage) {
        const int tile = item.slice / k_splits * tiles + item.tile;
        const int piece = (item.slice % k_splits * k + column) / 32;
#pragma unroll
        for (int i = 0; i < 2; i++)
          copy_operand(stage + X_BYTES + i * w_bytes / 2, w_bytes / 4, map, (piece + i) * 256, tile,
                       plan.width / 32, plan.shares_weights, ring.full());
      });
    } else if (warp == WORKERS + 1) {
      if (!overlapped) pdl_wait();  // this wait covers the writes of y, which all need these tokens
      pdl_release();
      load(X_BYTES, [&](const Item& item, int column, u8* stage) {
        copy_operand(stage, X_BYTES / 2, maps.x, (item.slice * x_pitch + column) / 2, item.token,
                     GROUP / 2, !plan.shares_weights, ring.full());
      });
      pdl_wait();
    }
    sync_pair();
  } else {
    grow_registers<232>();
    multiply<NARROWEST>(plan, schedule, ring, stages, y, count, tiles, k, slices, limit);
    sync_pair();  // the other block may still arrive at this one's barriers
  }
}
