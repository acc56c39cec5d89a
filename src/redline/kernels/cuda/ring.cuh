// A multi-stage pipeline in shared memory: producer warps fill the stages of a ring, and consumer
// warps compute from them. This file also has the swizzled layout in which both mma and wgmma read
// bf16 rows from a stage.
#pragma once
#include "common.cuh"

DEVICE void warp_arrive(u64* barrier) {
  __syncwarp();
  barrier_arrive(barrier, threadIdx.x % 32 == 0);
}

// A consumer warp calls this when it has finished with a stage that bulk copies fill. The fence is
// needed because the barrier's arrival can overtake the warp's own reads, and the next bulk copy
// does not wait for those.
DEVICE void release_stage(u64* empty) { fence_async(), warp_arrive(empty); }

// A thread's position in the ring. Each thread keeps its own copy, and advances it once per stage.
struct Ring {
  u64* barriers;  // two for each stage: "full", then "empty"
  int stages, stage = 0, phase = 0;

  DEVICE Ring(void* barriers, int stages) : barriers((u64*)barriers), stages(stages) {}

  // Initializes the barriers with the number of arrivals that each needs. The whole block calls
  // this, and its warps share the work, because a warp can only set one barrier at a time.
  DEVICE void prepare(int producers, int consumers) {
    const int warp = warp_index();
    if (elect_one())
#pragma unroll 1
      for (int i = warp; i < 2 * stages; i += blockDim.x / 32)
        barrier_init(barriers + i, i % 2 ? consumers : producers);
  }

  DEVICE void init(int producers, int consumers) {
    prepare(producers, consumers);
    fence_async();
    __syncthreads();
  }

  DEVICE u64* full() const { return barriers + 2 * stage; }
  DEVICE u64* empty() const { return barriers + 2 * stage + 1; }
  DEVICE void wait_full() const { barrier_wait(full(), phase); }
  DEVICE void wait_empty() const { barrier_wait(empty(), phase ^ 1); }

  DEVICE void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }

  // Releases the stage without a fence, which is cheaper than release_stage. It is safe only if the
  // warp has not written to the stage, and `result` depends on every value that it read there.
  DEVICE void release_after(u32 result) const {
    warp_arrive(after_result(empty(), result, stages >> 31));
  }
};

// Returns a word for release_after that depends on the last mma into each of COUNT accumulators. An
// accumulator is four floats.
template <int COUNT>
DEVICE u32 depend_on_sums(const float* sums) {
  u32 any = 0;
#pragma unroll
  for (int i = 0; i < COUNT; i++) any |= __float_as_uint(sums[4 * i]);
  return any;
}

// The byte offset of a row's 16-byte chunk in a stage. The ROWS rows are stored as slabs of 64
// columns. Within a slab, a row's eight chunks are permuted, so that the same chunk of eight rows
// covers all memory banks.
template <int ROWS>
DEVICE int swizzled(int row, int chunk) {
  return (chunk / 8 * ROWS + row) * 128 + ((chunk ^ row) & 7) * 16;
}

// The wgmma descriptor of such slabs: 128-byte swizzle, 1024 bytes between groups of eight rows.
template <int ROWS>
DEVICE u64 wgmma_descriptor(const void* slabs) {
  return 1ull << 62 | 64ull << 32 | (u64)(ROWS * 8) << 16 | (shared_address(slabs) & 0x3ffff) >> 4;
}

// The wgmma descriptor of an operand that lies in blocks of eight rows by 16 bytes. The blocks along
// K are adjacent, and the next eight rows lie `stride` bytes further on.
DEVICE u64 unswizzled_descriptor(const void* blocks, int stride) {
  return (u64)(stride / 16) << 32 | 8 << 16 | (shared_address(blocks) & 0x3ffff) >> 4;
}

template <int COUNT, typename T>
DEVICE void pin_all(T* registers) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) pin(registers[i]);
}
