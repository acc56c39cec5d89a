// The order of a dense GEMM's items.
#pragma once
#include "common.cuh"

// The group and the block of rows of a dense GEMM's item. Items are ordered in bands of `tallest`
// groups, so that blocks that run together share both operands in L2.
DEVICE uint2 in_bands(u32 item, u32 groups, u32 row_blocks, u32 tallest = 16) {
  const u32 band = item / (tallest * row_blocks) * tallest, within = item - band * row_blocks;
  const u32 height = min(tallest, groups - band);
  return {band + within % height, within / height};
}
