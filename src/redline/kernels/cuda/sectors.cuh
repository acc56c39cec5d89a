// Accesses fp32 rows of which each lane has eight columns. If a lane's columns were adjacent, each
// 16-byte access would use half a sector, and L2 would do twice the work. So two lanes *interleave*
// their 16 columns: each has two runs of four.
#pragma once
#include "common.cuh"

// `adjacent` points at the first of the eight columns that the lane would have without
// interleaving.
DEVICE void load_interleaved(float* to, const float* adjacent) {
  const float* from = adjacent - threadIdx.x % 2 * 4;
  load_floats<4>(to, from), load_floats<4>(to + 4, from + 8);
}

DEVICE void store_interleaved(float* adjacent, const float* from) {
  float* to = adjacent - threadIdx.x % 2 * 4;
  store_floats<4>(to, from), store_floats<4>(to + 8, from + 4);
}

// Converts eight columns in COUNT registers from either layout to the other. Whole warps call this.
template <int COUNT, typename T>
DEVICE void swap_halves(T* v) {
  const bool odd = threadIdx.x % 2;
#pragma unroll
  for (int i = 0; i < COUNT / 2; i++) {
    const T other = __shfl_xor_sync(ALL_LANES, odd ? v[i] : v[COUNT / 2 + i], 1);
    v[i] = odd ? other : v[i], v[COUNT / 2 + i] = odd ? v[COUNT / 2 + i] : other;
  }
}
