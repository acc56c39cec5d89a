// More wrappers as in ptx.cuh: the copy engine's tensor copies, and clusters of two
// blocks.
#pragma once
#include "ptx.cuh"

#define PAIRED_KERNEL(threads) \
  KERNEL(threads, 1)           \
  __cluster_dims__(2, 1, 1)
#define GRID_CONSTANT const __grid_constant__

// Describes a matrix of 32-bit words, and the size of a box; see `TensorMap` in runtime.py.
struct __align__(64) TensorMap {
  u64 opaque[16];
};

// Copies the box that starts at this word of this row. What lies outside the matrix reads as zero.
DEVICE void copy_box(void* to, const TensorMap* map, int word, int row, u64* barrier,
                     u64 policy = normal_policy()) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(map), "r"(word), "r"(row), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

// The same for a box of 64 rows from a multiple of eight, whose row 8 a + b lands in row 8 b + a.
DEVICE void copy_transposed_box(void* to, const TensorMap* map, int word, int row, u64* barrier,
                                u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(map), "r"(word), "r"(row >> 3), "r"(0), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

// Gives both blocks of a cluster two boxes, which are `box_rows` rows apart and land `box_bytes`
// apart. Both blocks call this with the same arguments, and each reads one box from L2.
DEVICE void copy_boxes_to_pair(u8* to, int box_bytes, const TensorMap* map, int word, int row,
                               int box_rows, u64* barrier) {
  const int rank = blockIdx.x % 2;
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
          shared_address(to + rank * box_bytes)),
      "l"(map), "r"(word), "r"(row + rank * box_rows), "r"(shared_address(barrier)), "h"((u16)3)
      : "memory");
}

// Arrives at the barrier that lies at this address in the cluster's block `rank`.
DEVICE void barrier_arrive_in_pair(u64* barrier, int rank, bool condition) {
  asm volatile(
      "{.reg .pred go; .reg .b32 at; setp.ne.b32 go, %2, 0; mapa.shared::cluster.u32 at, %0, %1;"
      "@go mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(shared_address(barrier)),
      "r"(rank), "r"((int)condition)
      : "memory");
}

// The cluster's first block stores `value` at `slot` in both blocks, and arrives at both blocks'
// `barrier` once it has landed. One thread of each block calls this.
DEVICE void post_to_pair(u32* slot, u64* barrier, u32 value) {
#pragma unroll
  for (int rank = 0; rank < 2; rank++)
    if (blockIdx.x % 2 == 0)
      asm volatile(
          "{.reg .b32 to, at; mapa.shared::cluster.u32 to, %0, %3;"
          "mapa.shared::cluster.u32 at, %1, %3;"
          "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [at], 4;"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [at];}" ::"r"(
              shared_address(slot)),
          "r"(shared_address(barrier)), "r"(value), "r"(rank)
          : "memory");
}

// __syncthreads() for both blocks of a cluster.
DEVICE void sync_pair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
