// Stands in for kernels/cuda/ptx_tma.cuh. Blocks run one after another, so each block of a cluster
// also does what the other would do for it.
#pragma once
#include "ptx.cuh"

#define PAIRED_KERNEL(threads) static void
#define GRID_CONSTANT const

struct TensorMap {
  const u32* words;
  int rows, row_words, box_rows, box_words, swizzled;
};

inline void copy_box(void* to, const TensorMap* map, int word, int row, u64* barrier) {
  emulator::require(!emulator::readers[barrier], "a bulk copy can overtake reads with no fence");
  emulator::require(word % 4 == 0 && map->row_words % 4 == 0, "misaligned box");
  require_aligned(to, map->swizzled ? 1024 : 128), require_aligned(map->words, 16);
  for (int r = 0; r < map->box_rows; r++)
    for (int w = 0; w < map->box_words; w++) {
      const bool inside = row + r < map->rows && word + w < map->row_words;
      ((u32*)to)[r * map->box_words + (map->swizzled ? w ^ r % 8 * 4 : w)] =
          inside ? map->words[(size_t)(row + r) * map->row_words + word + w] : 0;
    }
  barrier_update(barrier, 0, -4 * map->box_rows * map->box_words);
}

inline void copy_boxes_to_pair(u8* to, int box_bytes, const TensorMap* map, int word, int row,
                               int box_rows, u64* barrier) {
  emulator::require(gridDim.x % 2 == 0, "half a cluster");
  for (int rank : {0, 1})
    copy_box(to + rank * box_bytes, map, word, row + rank * box_rows, barrier);
}

inline void barrier_arrive_in_pair(u64* p, int, bool condition) { barrier_arrive(p, condition); }
inline void sync_pair() { __syncthreads(); }

// A store happens as late as it may, so that a missing wait shows.
static std::vector<std::function<void()>> pending_stores[1024];

inline void store_bulk(void* to, const void* from, int bytes) {
  emulator::require(bytes > 0 && bytes % 16 == 0, "odd bulk store");
  pending_stores[threadIdx.x].push_back([=] { copy_aligned(to, from, bytes, 16); });
}

inline void store_box(const TensorMap* map, int word, int row, const void* from) {
  require_aligned(from, 128);
  for (int r = 0; r < min(map->box_rows, map->rows - row); r++)
    store_bulk((u32*)map->words + (size_t)(row + r) * map->row_words + word,
               (const u32*)from + r * map->box_words, 4 * map->box_words);
}

inline void commit_stores() {}
inline void wait_for_stores() {
  for (const auto& store : std::exchange(pending_stores[threadIdx.x], {})) store();
}
inline void wait_for_store_reads() { wait_for_stores(); }
