// How GPU kernels find, write and read the cache rows of spec/layers/cache.py. gpu_rows.py fills in
// these structs.
#pragma once
#include "common.cuh"

// The counterpart of Python's `RowFormat`. A row is all bf16, or its first CODED values are e4m3,
// with one scale for every BLOCK of them. A chunk is eight values.
template <int VALUES, int CODED, int BLOCK, int SCALE_BYTES>
struct RowFormat {
  static constexpr int WIDTH = VALUES, CHUNKS = VALUES / 8;
  static constexpr bool NARROW = CODED > 0;
  static constexpr int UNCODED_AT = (CODED + CODED / BLOCK * SCALE_BYTES + 3) / 4 * 4;
  static constexpr int BYTES = UNCODED_AT + 2 * (VALUES - CODED);

  static DEVICE float scale_of(const u8* row, int chunk) {
    const int block = chunk * 8 / BLOCK;
    return SCALE_BYTES == 4 ? ((const float*)(row + CODED))[block]
                            : __uint_as_float(row[CODED + block] << 23);
  }

  // Returns a chunk converted exactly to bf16, without applying its scale.
  static DEVICE uint4 unscaled(const u8* row, int chunk) {
    if (!NARROW) return ((const uint4*)row)[chunk];
    if (chunk * 8 >= CODED) {
      const u32* from = (const u32*)(row + UNCODED_AT + 2 * (chunk * 8 - CODED));
      return make_uint4(from[0], from[1], from[2], from[3]);
    }
    u32 pairs[4];
    widen_e4m3x8(pairs, make_uint2(((const u32*)row)[2 * chunk], ((const u32*)row)[2 * chunk + 1]));
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
  }

  // Quantizes and writes a row. Whole warps call this, with adjacent chunks in adjacent lanes.
  // Chunks past the row's end do nothing.
  static DEVICE void write(u8* row, int chunk, const float* v) {
    u32 peak = 0;  // compared as bits, so that NaN is the largest
#pragma unroll
    for (int i = 0; i < 8; i++) peak = max(peak, __float_as_uint(v[i]) & 0x7fffffff);
#pragma unroll
    for (int bit = 1; NARROW && bit < BLOCK / 8; bit *= 2)
      peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, bit));
    if (chunk >= CHUNKS) return;
    if (chunk * 8 >= CODED) {
      const uint4 packed = pack_bf16x8(v);
      u32* to = (u32*)(row + UNCODED_AT + 2 * (chunk * 8 - CODED));
      if (NARROW)
        to[0] = packed.x, to[1] = packed.y, to[2] = packed.z, to[3] = packed.w;
      else
        *(uint4*)to = packed;
      return;
    }
    u32 bits = max(__float_as_uint(__uint_as_float(peak) / 448.f), __float_as_uint(0x1p-40f));
    if (SCALE_BYTES == 1) bits = min((bits + 0x7fffff) >> 23, 255u) << 23;
    const float scale = __uint_as_float(bits);
#pragma unroll
    for (int i = 0; i < 2; i++)
      ((u32*)row)[2 * chunk + i] = to_e4m3x2(v[4 * i] / scale, v[4 * i + 1] / scale) |
                                   to_e4m3x2(v[4 * i + 2] / scale, v[4 * i + 3] / scale) << 16;
    if (chunk * 8 % BLOCK) return;
    if (SCALE_BYTES == 4)
      ((float*)(row + CODED))[chunk * 8 / BLOCK] = scale;
    else
      row[CODED + chunk * 8 / BLOCK] = bits >> 23;
  }
};

// Rope for one chunk: rotates its adjacent pairs, unless the chunk is outside the rotated
// dimensions.
struct Rotation {
  bool rotates;
  float cos[4], sin[4];

  DEVICE void apply(float* v) const {
    if (!rotates) return;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float a = v[2 * i], b = v[2 * i + 1];
      v[2 * i] = fmaf(a, cos[i], -b * sin[i]), v[2 * i + 1] = fmaf(b, cos[i], a * sin[i]);
    }
  }
};

struct Rotations {
  const float* table;
  int dims;

  // Loads a chunk's rotation, where the rotated dimensions start at `first`. The table is seldom in
  // L2, so call this early.
  DEVICE Rotation of(int chunk, int first, int position) const {
    const int at = chunk * 8 - first;
    if (at < 0 || at >= dims) return {false};
    const float* row = table + (size_t)position * dims + at / 2;
    Rotation rotation = {true};
    load_floats<4>(rotation.cos, row), load_floats<4>(rotation.sin, row + dims / 2);
    return rotation;
  }

  // Loads the inverse of one pair's rotation.
  DEVICE void inverse(float& cos, float& sin, int pair, int position) const {
    const float* row = table + (size_t)position * dims + pair;
    cos = row[0], sin = -row[dims / 2];
  }
};

// The step's tokens, as in `Batch`.
struct Tokens {
  const int *count, *rows, *positions, *pages, *slot_tokens;
  int pages_per_row;

  DEVICE int page(int row, int index) const {
    return load_fresh(pages + (size_t)row * pages_per_row + index);
  }

  // The batch index of a request's position, or -1 if it is not in this step. `slot_tokens` holds
  // garbage at other slots, so its answer is checked.
  DEVICE int find(int row, int position) const {
    if (position / PAGE_TOKENS >= pages_per_row) return -1;
    const size_t slot =
        (size_t)page(row, position / PAGE_TOKENS) * PAGE_TOKENS + position % PAGE_TOKENS;
    const u32 token = load_fresh(slot_tokens + slot);
    if (token >= (u32)load_fresh(count)) return -1;
    return load_fresh(rows + token) == row && load_fresh(positions + token) == position ? (int)token
                                                                                        : -1;
  }
};

// Paged entries: one row for every `ratio` tokens.
struct Pool {
  u8* start;  // the pool's address in the arena's first page
  int page_bytes, row_bytes, ratio, shift;

  DEVICE u8* entry(const Tokens& tokens, int row, int number) const {
    const int first = number * ratio;
    return start + (size_t)tokens.page(row, first / PAGE_TOKENS + shift) * page_bytes +
           first % PAGE_TOKENS / ratio * row_bytes;
  }
};

// A request's last `slots` rows, indexed by position modulo `slots`.
struct RowRing {
  u8* arena;
  const int* tables;
  const u8* fresh;  // the rows of this step's tokens; null if they are in the ring already
  int page_bytes, row_bytes, fresh_pitch, table_pages, first, slots;

  DEVICE u8* slot(int table, int position) const {
    const int index = first + position % slots, per_page = page_bytes / row_bytes;
    const int page = load_fresh(tables + (size_t)table * table_pages + index / per_page);
    return arena + (size_t)page * page_bytes + index % per_page * row_bytes;
  }

  // A position's row, from this step if it is there, and otherwise from the ring.
  DEVICE const u8* recent(const Tokens& tokens, int row, int position) const {
    const u8* kept = slot(row, position);
    const int token = fresh ? tokens.find(row, position) : -1;
    return token < 0 ? kept : fresh + (size_t)token * fresh_pitch;
  }
};

DEVICE void copy_row(u8* to, const u8* from, int bytes, int thread, int threads) {
  constexpr int AT_ONCE = 4;  // loads in flight
  for (int first = thread; first < bytes / 8; first += AT_ONCE * threads) {
    uint2 v[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (first + i * threads < bytes / 8)
        v[i] = load_fresh((const uint2*)from + first + i * threads);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (first + i * threads < bytes / 8) ((uint2*)to)[first + i * threads] = v[i];
  }
}

// Calls `run` in the whole warp with each lane for which `is_wanted` holds, in order.
template <typename Run>
DEVICE void for_each_lane(bool is_wanted, Run run) {
  u32 waiting = is_wanted ? threadIdx.x % 32 : 32;
  for (int lane; (lane = __reduce_min_sync(ALL_LANES, waiting)) < 32;) {
    if (waiting == lane) waiting = 32;
    run(lane);
  }
}
