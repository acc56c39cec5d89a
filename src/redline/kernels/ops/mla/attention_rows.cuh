// What sparse_attention.cu and masked_attention.cu share: reading queries, copying cache rows into
// shared memory, and writing results. A query row is one head of one token.
//
//   HEADS      query heads
//   WINDOW     the sliding window's length in positions; 0 for MLA
//   ROW_*      the cache rows' format; see cache_rows.cuh
//   QUERY_DIM  the width of a head in `queries`
#pragma once
#include "cache_rows.cuh"
#include "masked_tokens.cuh"
#include "online_softmax.cuh"

typedef RowFormat<ROW_WIDTH, ROW_CODED, ROW_BLOCK, ROW_SCALE_BYTES> Row;
// A slab is 64 columns. With rope, the last one is rotated.
constexpr int SLABS = ROW_WIDTH / 64, LOADERS = 128;

struct Queries {
  const uint4 *absorbed, *queries;  // in MLA, a query's first VALUES come from `absorbed`
  float scale, eps;

  // One of the eight chunks of a slab, before the norm and rope.
  DEVICE uint4 load(size_t row, int slab, int chunk) const {
    const uint4* from = !WINDOW && slab < VALUES / 64
                            ? absorbed + row * (VALUES / 8)
                            : queries + (row + 1) * (QUERY_DIM / 8) - Row::CHUNKS;
    return load_fresh(from + 8 * slab + chunk);
  }

  DEVICE float norm_factor(float squares) const {
    return rsqrtf(fmaf(squares, 1.f / ROW_WIDTH, eps));
  }
};

DEVICE uint2 float_pair(float a, float b) {
  return make_uint2(__float_as_uint(a), __float_as_uint(b));
}

DEVICE float add_squares(float squares, uint4 chunk) {
  float v[8];
  unpack_bf16x8(v, chunk);
#pragma unroll
  for (int i = 0; i < 8; i++) squares = fmaf(v[i], v[i], squares);
  return squares;
}

DEVICE uint4 scale_and_rotate(uint4 chunk, float factor, const Rotation& rotation) {
  float v[8];
  unpack_bf16x8(v, chunk);
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] *= factor;
  rotation.apply(v);
  return pack_bf16x8(v);
}

// Copies slabs FIRST to END of cache rows into a swizzled stage of ROWS rows, as bf16. Each of four
// warps takes a quarter of the rows, with eight lanes to a row. e4m3 rows pass through registers.
template <int ROWS, int FIRST = 0, int END = SLABS>
struct RowCopy {
  static constexpr int PASSES = ROWS / 16, CODED_SLABS = ROW_CODED / 64;
  static constexpr int SCALE_WORDS = (Row::UNCODED_AT - ROW_CODED) / 4;
  const u8* rows[PASSES];
  uint4 chunks[PASSES][END - FIRST];
  u32 scales[PASSES][SCALE_WORDS + 1];

  // The lanes from `first_lane` on give the addresses of the warp's rows.
  DEVICE void start(const u8* address, int first_lane) {
    const int lane = threadIdx.x % 32, chunk = lane % 8;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const u8* row =
          (const u8*)__shfl_sync(ALL_LANES, (u64)address, first_lane + 4 * pass + lane / 8);
      rows[pass] = row;
#pragma unroll
      for (int slab = FIRST; slab < END * Row::NARROW; slab++) {
        uint2 low, high = {};
        if (slab < CODED_SLABS) {
          low = load_fresh((const uint2*)row + 8 * slab + chunk);
        } else {  // such rows are aligned to only eight bytes
          const uint2* from = (const uint2*)(row + Row::UNCODED_AT) + 2 * chunk;
          low = load_fresh(from), high = load_fresh(from + 1);
        }
        chunks[pass][slab - FIRST] = make_uint4(low.x, low.y, high.x, high.y);
      }
#pragma unroll
      for (int word = scale_byte(FIRST) / 8 * 2; word < SCALE_WORDS; word += 2) {
        if (4 * word > scale_byte(END - 1)) break;
        const uint2 two = load_fresh((const uint2*)(row + ROW_CODED) + word / 2);
        scales[pass][word] = two.x, scales[pass][word + 1] = two.y;
      }
    }
  }

  // Each thread arrives at `full` once its part has landed.
  DEVICE void finish(u8* stage, u64* full) const {
    const int thread = threadIdx.x % LOADERS, chunk = thread % 8;
    const int own = swizzled<ROWS>(thread / 32 * (ROWS / 4) + thread % 32 / 8, chunk);
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      u8* to = stage + (own ^ pass % 2 * 64) + pass * 4 * 128;
#pragma unroll
      for (int slab = FIRST; slab < END; slab++) {
        if (Row::NARROW)
          *(uint4*)(to + slab * ROWS * 128) = widened(pass, slab);
        else
          copy_async_16(to + slab * ROWS * 128, rows[pass] + 128 * slab + 16 * chunk);
      }
    }
    if (!Row::NARROW) return barrier_arrive_after_copies(full);
    if (ROWS == 64) fence_async();  // wgmma reads such stages
    barrier_arrive(full);
  }

  static DEVICE int scale_byte(int slab) { return slab * 64 / ROW_BLOCK * ROW_SCALE_BYTES; }

  DEVICE uint4 widened(int pass, int slab) const {
    const uint4 codes = chunks[pass][slab - FIRST];
    if (slab >= CODED_SLABS) return codes;
    const u32 word = scales[pass][scale_byte(slab) / 4];
    const float scale = __uint_as_float(
        ROW_SCALE_BYTES == 4 ? word : (word >> scale_byte(slab) % 4 * 8 & 255) << 23);
    u32 pairs[4];
    e4m3x4_to_fp16x2(pairs[0], pairs[1], codes.x), e4m3x4_to_fp16x2(pairs[2], pairs[3], codes.y);
    float v[8];
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = fp16_half(pairs[i / 2], i % 2) * scale;
    return pack_bf16x8(v);
  }
};

// Writes COLUMNS of a query row's result, from `first` on. A lane has two adjacent columns of
// every eight, and those pairs are PITCH apart in `sums`.
template <int COLUMNS, int PITCH>
DEVICE void write_result(u16* out, size_t row, bool is_used, int first, const float* sums,
                         float total, const Rotations& rotations, int position) {
  const int t = threadIdx.x % 4;
  const float factor = fast_reciprocal(total);
  Rotation back[2] = {};
#pragma unroll
  for (int i = 0; i < 8 && WINDOW; i++) {
    back[i / 4].rotates = first + COLUMNS == VALUES;
    if (back[0].rotates)
      rotations.inverse(back[i / 4].cos[i % 4], back[i / 4].sin[i % 4], 4 * i + t, position);
  }
#pragma unroll
  for (int chunk = 0; chunk < COLUMNS / 8; chunk += 4) {
    float v[8];
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = sums[PITCH * (chunk + i / 2) + i % 2] * factor;
    if (WINDOW && chunk >= COLUMNS / 8 - 8) back[chunk / 4 % 2].apply(v);
    const uint4 packed = pack_bf16x8(v);
    u32 words[4] = {packed.x, packed.y, packed.z, packed.w};
    transpose_fours(words);
    if (is_used)
      ((uint4*)(out + row * VALUES + first))[chunk + t] =
          make_uint4(words[0], words[1], words[2], words[3]);
  }
}
