// Applies the head norm and rope to one head of one token. LANES adjacent threads share the head,
// and each holds two chunks of eight dimensions. Those are one chunk from each half of the rotated
// dimensions, or two unrotated chunks.
//
//   HEADS, KV_HEADS, HEAD_DIM
//   NORM     whether queries and keys have an RMS norm
//   ROTATED  how many of a head's first dimensions are rotated; a multiple of 16
#pragma once
#include "axes.cuh"
#include "cache.cuh"

constexpr int LANES = HEAD_DIM / 16, ALL_HEADS = HEADS + 2 * KV_HEADS;

struct Rope {
  const u16* qkv;  // laid out as `projected` describes
  const float *query_norm, *key_norm, *rotations;
  float eps, inverse_key_scale, inverse_value_scale;
};

struct RotatedHead {
  int head;  // from 0 to ALL_HEADS - 1
  float v[2][8], cos_sin[2][8], weight[2][8];
  uint4 raw[2];

  static DEVICE bool is_rotated() { return threadIdx.x % LANES < ROTATED / 16; }
  static DEVICE int chunk(int half) {
    const int lane = threadIdx.x % LANES;
    return is_rotated() ? lane + half * (ROTATED / 16) : 2 * lane + half;
  }

  // Loads and rotates the head. Whole warps must call this. It requests the constants first, and
  // then waits for the previous kernel.
  DEVICE RotatedHead(const Rope& rope, int token, int position, int head) {
    load_constants(rope, position, head, head < HEADS);
    pdl_wait();
    load(rope, token), rotate(rope);
  }

  // With this constructor the caller takes those steps itself, to overlap the loads of several
  // heads.
  DEVICE RotatedHead() {}

  DEVICE void load_constants(const Rope& rope, int position, int index, bool query) {
    head = index;
    const float* angles = rope.rotations + (size_t)position * ROTATED;
    const float* norm = query ? rope.query_norm : rope.key_norm;
    // Plain loads, through L1, because every head reads the same constants.
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const int dimension = chunk(i / 8) * 8 + i % 8;
      const float identity = i < 8;
      *(float4*)&cos_sin[i / 8][i % 8] = is_rotated()
                                             ? *(const float4*)(angles + dimension)
                                             : make_float4(identity, identity, identity, identity);
      if (NORM) *(float4*)&weight[i / 8][i % 8] = *(const float4*)(norm + dimension);
    }
  }

#if IMAGE_SLOTS
  DEVICE RotatedHead(const Rope& rope, int token, const Axes& axes, int head) {
    load_constants(rope, axes.time, head, head < HEADS);
    load_image_angles(rope, axes);
    pdl_wait();
    load(rope, token), rotate(rope);
  }

  // Follows `load_constants` at `axes.time`, and corrects the angles if the token is an image's.
  DEVICE void load_image_angles(const Rope& rope, const Axes& axes) {
    if (is_rotated() && !axes.are_equal())
      axes.load_angles(cos_sin[0], cos_sin[1], rope.rotations, chunk(0) * 8);
  }
#endif

  DEVICE void load(const Rope& rope, int token) {
    const uint4* from = projected(rope.qkv, token, head);
    raw[0] = load_fresh(from + chunk(0)), raw[1] = load_fresh(from + chunk(1));
  }

  DEVICE void rotate(const Rope& rope) {
    unpack_bf16x8(v[0], raw[0]), unpack_bf16x8(v[1], raw[1]);
    float squares = 0.f;
    if (NORM) {
#pragma unroll
      for (int i = 0; i < 16; i++) squares = fmaf(v[i / 8][i % 8], v[i / 8][i % 8], squares);
      squares = lanes_sum<1, LANES>(squares);
    }
    if (is_value()) return;
    const float scale = rsqrtf(fmaf(squares, 1.f / HEAD_DIM, rope.eps));
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float a = NORM ? v[0][i] * scale * weight[0][i] : v[0][i];
      const float b = NORM ? v[1][i] * scale * weight[1][i] : v[1][i];
      v[0][i] = fmaf(a, cos_sin[0][i], -b * cos_sin[1][i]);
      v[1][i] = fmaf(b, cos_sin[0][i], a * cos_sin[1][i]);
    }
  }

  DEVICE bool is_query() const { return head < HEADS; }
  DEVICE bool is_value() const { return head >= HEADS + KV_HEADS; }

  DEVICE void store_query(uint4* row) const {
#pragma unroll
    for (int half = 0; half < 2; half++) row[chunk(half)] = pack_bf16x8(v[half]);
  }

  DEVICE void store_cached(const Rope& rope, Cached* row) const {
    const float inverse = is_value() ? rope.inverse_value_scale : rope.inverse_key_scale;
#pragma unroll
    for (int half = 0; half < 2; half++) row[chunk(half)] = to_cached(v[half], inverse);
  }
};
