// The FP8 form of a prompt token's activations. It lies in a row as long as the bf16 one: an e4m3
// code for each column, and then an fp32 scale for every 128 columns.
#pragma once
#include "common.cuh"

constexpr int SCALE_COLUMNS = 128;

// The scale of a group whose largest magnitude is `largest`.
DEVICE float group_scale(float largest) { return fmaxf(largest, 1e-10f) * (1.f / 448); }

// The byte offset of columns 2 `pair` and 2 `pair` + 1 among the codes of 16 columns. The weights
// have the same order; see packing.py.
DEVICE constexpr int pair_offset(int pair) { return pair % 4 * 4 + pair / 4 * 2; }

// Four codes, of `v` divided by its group's scale.
DEVICE u32 to_codes(const float* v, float inverse) {
  return to_e4m3x2(v[0] * inverse, v[1] * inverse) | to_e4m3x2(v[2] * inverse, v[3] * inverse)
                                                         << 16;
}

// Puts codes into that order. The lanes whose indices differ in BIT trade words, so that the lower
// one has both `first`s and the other both `second`s. The higher lane's columns lie eight further
// on.
template <int BIT>
DEVICE uint2 interleave_codes(u32 first, u32 second) {
  const bool higher = threadIdx.x & BIT;
  const u32 other = __shfl_xor_sync(ALL_LANES, higher ? first : second, BIT);
  const u32 left = higher ? other : first, right = higher ? second : other;
  return {__byte_perm(left, right, 0x5410), __byte_perm(left, right, 0x7632)};
}

// Quantizes a group of a bf16 row of `k` columns into `row`, which may be null. LANES adjacent
// lanes share the group, and take turns at its chunks of eight columns. A lane's first is
// `first_chunk`.
template <int LANES>
DEVICE void store_group(u8* row, int k, int first_chunk, const uint4* chunks) {
  constexpr int COUNT = SCALE_COLUMNS / 8 / LANES;
  float v[COUNT][8], largest = 0.f;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    unpack_bf16x8(v[i], chunks[i]);
#pragma unroll
    for (int j = 0; j < 8; j++) largest = fmaxf(largest, fabsf(v[i][j]));
  }
  const float scale = group_scale(lanes_max<1, LANES>(largest)), inverse = 1.f / scale;
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const uint2 codes = interleave_codes<1>(to_codes(v[i], inverse), to_codes(v[i] + 4, inverse));
    if (row) ((uint2*)row)[first_chunk + i * LANES] = codes;
  }
  if (row && threadIdx.x % LANES == 0) ((float*)(row + k))[first_chunk / 16] = scale;
}
