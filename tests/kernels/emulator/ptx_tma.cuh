// Stands in for kernels/cuda/ptx_tma.cuh. Blocks run one after another, so each block of a cluster
// also does what the other would do for it.
#pragma once
#include "ptx.cuh"

#define PAIRED_KERNEL(threads) static void
#define GRID_CONSTANT const

struct TensorMap {
  const u32* words;
  int rows, row_words, box_rows, box_words, swizzled, transposed;
};

inline void copy_box(void* to, const TensorMap* map, int word, int row, u64* barrier, u64 = 0) {
  emulator::require(!emulator::readers[barrier], "a bulk copy can overtake reads with no fence");
  emulator::require(word % 4 == 0 && map->row_words % 4 == 0, "misaligned box");
  require_aligned(to, map->swizzled ? 1024 : 128), require_aligned(map->words, 16);
  for (int r = 0; r < map->box_rows; r++)
    for (int w = 0; w < map->box_words; w++) {
      const int from = row + (map->transposed ? r % 8 * 8 + r / 8 : r);
      const bool inside = from < map->rows && word + w < map->row_words;
      ((u32*)to)[r * map->box_words + (map->swizzled ? w ^ r % 8 * 4 : w)] =
          inside ? map->words[(size_t)from * map->row_words + word + w] : 0;
    }
  barrier_update(barrier, 0, -4 * map->box_rows * map->box_words);
}

inline void copy_transposed_box(void* to, const TensorMap* map, int word, int row, u64* barrier,
                                u64) {
  emulator::require(map->transposed && map->box_rows == 64 && row % 8 == 0, "not a transposed box");
  copy_box(to, map, word, row, barrier);
}

inline void copy_boxes_to_pair(u8* to, int box_bytes, const TensorMap* map, int word, int row,
                               int box_rows, u64* barrier) {
  emulator::require(gridDim.x % 2 == 0, "half a cluster");
  for (int rank : {0, 1})
    copy_box(to + rank * box_bytes, map, word, row + rank * box_rows, barrier);
}

inline void barrier_arrive_in_pair(u64* p, int, bool condition) { barrier_arrive(p, condition); }

inline void post_to_pair(u32* slot, u64* barrier, u32 value) {
  static std::vector<u32> posted;
  if (blockIdx.x % 2 == 0)
    posted.push_back(value);
  else
    value = posted.front(), posted.erase(posted.begin());
  *slot = value, barrier_arrive(barrier);
}

inline void sync_pair() { __syncthreads(); }
