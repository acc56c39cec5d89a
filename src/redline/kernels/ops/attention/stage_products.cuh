// The two GEMMs of prefill.cu and decode_group.cu, in which a warp has 16 of ROWS query rows. The
// queries, and a BLOCK of keys or values, lie in shared memory in the layout of `swizzled`.
//
//   HEAD_DIM
//   FP8_CACHE  whether the operands are fp16 instead of bf16
//   WGMMA      whether four warps multiply together, with Hopper's warp-group instruction
#pragma once
#include "ring.cuh"
#if WGMMA
#include "wgmma.cuh"
#endif

// sums += a b for 16 x 16 tiles, in the type of the stages.
DEVICE void multiply_tiles(float* sums, const u32* a, const u32* b) {
  if constexpr (FP8_CACHE)
    mma_fp16(sums, a, b[0], b[1]), mma_fp16(sums + 4, a, b[2], b[3]);
  else
    mma(sums, a, b[0], b[1]), mma(sums + 4, a, b[2], b[3]);
}

// The offset of a lane's row of a tile, from its offset `own` in the first tile. In this form, the
// tiles differ by constants from four addresses.
template <int STAGE_ROWS>
DEVICE int tile_offset(int own, int row, int column) {
  return (own ^ column % 4 * 32) + (column / 4 * STAGE_ROWS + row * 16) * 128;
}

// start_scores and start_values only start their GEMMs. finish<N> returns once all but the last N
// of those have ended.
template <int PENDING>
DEVICE void finish() {
  if constexpr (WGMMA)
    wgmma_wait<PENDING>();
  else
    __syncwarp();
}

template <int ROWS, int BLOCK>
DEVICE void start_scores(float* s, const u8* queries, const u8* keys, int warp) {
#if WGMMA
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < HEAD_DIM / 16; k++)
    wgmma_shared<BLOCK, FP8_CACHE>(
        s, wgmma_descriptor<ROWS>(queries + warp / 4 * 64 * 128) + k / 4 * ROWS * 8 + k % 4 * 2,
        wgmma_descriptor<BLOCK>(keys) + k / 4 * BLOCK * 8 + k % 4 * 2, k > 0);
  wgmma_commit();
#else
  const int lane = threadIdx.x % 32;
  const int query = swizzled<ROWS>(warp * 16 + lane % 16, lane / 16);
  const int key = swizzled<BLOCK>(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int i = 0; i < BLOCK / 2; i++) s[i] = 0.f;
#pragma unroll
  for (int k = 0; k < HEAD_DIM / 16; k++) {
    u32 a[4], b[4];
    load_matrices(a, queries + tile_offset<ROWS>(query, 0, k));
#pragma unroll
    for (int n = 0; n < BLOCK / 16; n++)
      load_matrices(b, keys + tile_offset<BLOCK>(key, n, k)), multiply_tiles(s + 8 * n, a, b);
  }
#endif
}

template <int BLOCK>
DEVICE void start_values(float* acc, const u32 (*weights)[4], const u8* values) {
#if WGMMA
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < BLOCK / 16; k++)
    wgmma<HEAD_DIM, 1, FP8_CACHE>(acc, weights[k], wgmma_descriptor<BLOCK>(values) + k * 128);
  wgmma_commit();
#else
  const int lane = threadIdx.x % 32;
  const int value = swizzled<BLOCK>(lane % 16, lane / 16);
#pragma unroll
  for (int k = 0; k < BLOCK / 16; k++)
#pragma unroll
    for (int n = 0; n < HEAD_DIM / 16; n++) {
      u32 b[4];
      load_matrices_transposed(b, values + tile_offset<BLOCK>(value, k, n));
      multiply_tiles(acc + 8 * n, weights[k], b);
    }
#endif
}
