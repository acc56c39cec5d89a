// A delta-net layer's inputs and state, as one value head sees them.
//
// A state is a run of floats spread over a table of pages (`StateWork`). It holds every layer's
// matrices, and then a tail for each head: the convolution's past inputs; a header; and slots for
// inputs that the matrix has yet to take in. The header counts those, and has each one's gates.
// A head keeps its own copy of the queries and keys that it shares, so no two blocks share a byte.
//
//   KEY_HEADS, VALUE_HEADS
//   CHUNK_FLOATS  adjacent floats of a page; a multiple of a warp's share of a matrix
#pragma once
#include "common.cuh"
#include "runs.cuh"

constexpr int DIM = 128, TAPS = 3, GROUP = VALUE_HEADS / KEY_HEADS;
// A piece is four channels in bf16. A head's input is 32 each of query, key and value pieces.
constexpr int PIECES = 96;
constexpr int Z_PIECE = (2 * KEY_HEADS + VALUE_HEADS) * 32;

// Where one of a head's pieces lies among the layer's.
DEVICE int layer_piece(int head, int piece) {
  return (piece < 64 ? piece / 32 * KEY_HEADS + head / GROUP : 2 * KEY_HEADS + head) * 32 +
         piece % 32;
}

struct States {
  float* arena;
  const int* tables;
  int pages, page_chunks, table_pages, first_matrix, first_tail, tail_floats;

  DEVICE float* at(int table, u32 index) const {
    const u32 chunk = index / CHUNK_FLOATS;
    const int page = load_fresh(tables + (size_t)table * table_pages + chunk / page_chunks);
    return arena + ((size_t)(chunk % page_chunks) * pages + page) * CHUNK_FLOATS +
           index % CHUNK_FLOATS;
  }

  DEVICE float* matrix(int table, int head, int warp = threadIdx.x / 32) const {
    return at(table, first_matrix + (head * DIM + warp * 16) * DIM);
  }

  DEVICE uint2* past(int table, int head, int tap, int piece) const {
    return (uint2*)at(table, first_tail + head * tail_floats + 2 * (tap * PIECES + piece));
  }

  DEVICE int* count(int table, int head) const { return (int*)past(table, head, TAPS, 0); }
};

// A head's matrix, transposed, as the accumulators of eight warps. Lane 4 g + t of warp w has, in
// cells[n][i], value 16 w + g + 8 (i / 2) and key 8 n + 2 t + i % 2.
struct __align__(16) Matrix {
  float cells[DIM / 8][4];

  DEVICE void load(const float* share) {
#pragma unroll
    for (int n = 0; n < DIM / 8; n++)
      load_floats<4>(cells[n], share + (n * 32 + threadIdx.x % 32) * 4);
  }

  DEVICE void store(float* share) const {
#pragma unroll
    for (int n = 0; n < DIM / 8; n++)
      store_floats<4>(share + (n * 32 + threadIdx.x % 32) * 4, cells[n]);
  }
};

DEVICE void unpack_piece(float* to, uint2 v) {
  to[0] = low_bf16(v.x), to[1] = high_bf16(v.x), to[2] = low_bf16(v.y), to[3] = high_bf16(v.y);
}

DEVICE uint2 pack_piece(const float* v) {
  return make_uint2(to_bf16x2(v[0], v[1]), to_bf16x2(v[2], v[3]));
}

// `window` has a piece of the last four inputs, and `weights` the taps of its four channels.
DEVICE void convolve(float* out, const uint2* window, const float4* weights) {
  float x[TAPS + 1][4];
#pragma unroll
  for (int tap = 0; tap <= TAPS; tap++) unpack_piece(x[tap], window[tap]);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float4 w = weights[i];
    const float sum = fmaf(w.w, x[3][i], fmaf(w.z, x[2][i], fmaf(w.y, x[1][i], w.x * x[0][i])));
    out[i] = sum * fast_sigmoid(sum);
  }
}

// Scales a query (part 0) or a key (1), of which each lane has a piece.
DEVICE void l2_normalize(float* v, int part) {
  const float squares = fmaf(v[3], v[3], fmaf(v[2], v[2], fmaf(v[1], v[1], v[0] * v[0])));
  const float scale = rsqrtf((lanes_sum(squares) + 1e-6f) * (part == 0 ? DIM : 1));
#pragma unroll
  for (int i = 0; i < 4; i++) v[i] *= scale;
}

// The words that hold a token's decay gate and write gate, and then the two as a pair of bf16.
DEVICE void load_gates(u32* words, const u16* row, int head) {
  words[0] = load_fresh((const u32*)row + head / 2);
  words[1] = load_fresh((const u32*)row + (VALUE_HEADS + head) / 2);
}

DEVICE u32 pair_gates(const u32* words, int head) {
  return (words[0] >> head % 2 * 16 & 0xffff) | words[1] >> (VALUE_HEADS + head) % 2 * 16 << 16;
}

// log2 of the share of its state that a head keeps.
DEVICE float log2_kept(u32 gates, float log_rate, float rate_bias) {
  const float a = low_bf16(gates) + rate_bias;
  const float softplus = fmaxf(a, 0.f) + log1pf(fast_exp2(fabsf(a) * -LOG2_E));
  return fast_exp2(log_rate * LOG2_E) * softplus * -LOG2_E;
}

// A head's output, of which LANES adjacent threads have COUNT values each: its norm times silu(z).
template <int LANES, int COUNT = DIM / LANES>
DEVICE void norm_and_gate(float* v, const float* z, const float* gain, float eps) {
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < COUNT; i++) squares = fmaf(v[i], v[i], squares);
  const float scale = rsqrtf(fmaf(lanes_sum<1, LANES>(squares), 1.f / DIM, eps));
#pragma unroll
  for (int i = 0; i < COUNT; i++) v[i] = v[i] * scale * gain[i] * (z[i] * fast_sigmoid(z[i]));
}

// What prepare.cu leaves for scan.cu, by head and token. The pitch spreads rows over the banks.
constexpr int CHUNK_TOKENS = 64, RECORD_BYTES = 528;
struct KeyRecord {
  uint4 query[16], key[16], unused;
};
struct ValueRecord {
  uint4 solve[8], mix[8];  // this token's column of T and of P
  uint4 value[16];
  float kept_until, kept_after, unused[2];  // from the chunk's start to here, and on to its end
};
