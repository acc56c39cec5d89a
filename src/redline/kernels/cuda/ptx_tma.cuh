// More wrappers as in ptx.cuh: the copy engine's tensor copies and stores, and clusters of two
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
DEVICE void copy_box(void* to, const TensorMap* map, int word, int row, u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(map), "r"(word), "r"(row), "r"(shared_address(barrier))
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

// __syncthreads() for both blocks of a cluster.
DEVICE void sync_pair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Starts a copy from shared to global memory. The waits below cover a thread's committed stores.
DEVICE void store_bulk(void* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

DEVICE void store_box(const TensorMap* map, int word, int row, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(map),
      "r"(word), "r"(row), "r"(shared_address(from))
      : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
