// Stands in for kernels/cuda/ptx_system.cuh.
#pragma once
#include <unistd.h>

#include "ptx.cuh"

inline void store_system(u64* p, u64 v) { __atomic_store_n(p, v, __ATOMIC_RELAXED); }
inline u64 load_system(const u64* p) { return __atomic_load_n(p, __ATOMIC_RELAXED); }
inline void store_system_pair(u64* p, u64 first, u64 second) {
  emulator::require((size_t)p % 16 == 0, "misaligned address");
  store_system(p + 1, second), store_system(p, first);
}
inline void load_system_pair(u64* r, const u64* p) {
  r[1] = load_system(p + 1), r[0] = load_system(p);
}
// The other ranks are processes, which may need this core.
inline void between_polls() {
  static u32 polls;
  if (++polls % blockDim.x == 0) usleep(20);
  emulator::events++, emulator::give_way();
}
