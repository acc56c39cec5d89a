// The layout of a gated delta-net layer's inputs and recurrent state, and the maths that its
// kernels share.
//
// A request's state is a sequence of floats spread over a table of pages (see `StateWork`). It
// holds the matrices of all layers, and then a *tail* for each value head. A tail has three parts:
//    - the convolution's last TAPS inputs;
//    - a header, with the number of pending inputs and each one's gates;
//    - slots for the pending inputs, which have not been applied to the matrix yet.
// Value heads that share a key head each keep their own copy of its queries and keys, so no two
// blocks touch the same byte.
//
//   KEY_HEADS, VALUE_HEADS
//   CHUNK_FLOATS   contiguous floats in a page; a multiple of one warp's share of a matrix
//   SIGMOID        whether the output gate is sigmoid(z), instead of silu(z)
//   CHANNEL_DECAY  whether each key dimension has a decay gate of its own (KDA); GROUP is then 1
#pragma once
#include "common.cuh"
#include "runs.cuh"

constexpr int DIM = 128, TAPS = 3, GROUP = VALUE_HEADS / KEY_HEADS;
// A piece is four channels in bf16. A head's input is 32 query, 32 key and 32 value pieces, which
// are convolved. With CHANNEL_DECAY, 32 pieces of decay gates follow them.
constexpr int CONV_PIECES = 96, PIECES = CONV_PIECES + 32 * CHANNEL_DECAY;
// The first piece of the output gates (z) in a token's input.
constexpr int Z_PIECE = (2 * KEY_HEADS + VALUE_HEADS) * 32;

// Maps the index of a piece within one head's input to its index within the layer's input.
DEVICE int layer_piece(int head, int piece) {
  return (piece < 64 ? piece / 32 * KEY_HEADS + head / GROUP : 2 * KEY_HEADS + head) * 32 +
         piece % 32;
}

// With CHANNEL_DECAY, the decay gates and output gates come in a tensor of their own.
struct WideGates {
  const uint2* pieces;
  float max_decay;

  static constexpr int PITCH = 2 * VALUE_HEADS * 32;
  DEVICE const uint2* decays(size_t token, int head) const {
    return pieces + token * PITCH + head * 32;
  }
  DEVICE const uint2* z(size_t token, int head) const { return decays(token, VALUE_HEADS + head); }
};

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

// A head's state matrix, transposed, as the mma accumulators of eight warps. In lane 4 g + t of
// warp w, cells[n][i] is the cell of value dimension 16 w + g + 8 (i / 2) and key dimension
// 8 n + 2 t + i % 2.
struct __align__(16) Matrix {
  float cells[DIM / 8][4];

  DEVICE void load(const float* share) {
#pragma unroll
    for (int n = 0; n < DIM / 8; n++)
      load_floats<4>(cells[n], share + (n * 32 + threadIdx.x % 32) * 4);
  }

  // Multiplies key dimension 8 n + 2 t + j by kept[2 n + j].
  DEVICE void decay(const float* kept) {
#pragma unroll
    for (int i = 0; i < DIM / 2; i++) cells[i / 4][i % 4] *= kept[i / 4 * 2 + i % 2];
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

// The causal convolution and SiLU for one piece. `window` holds that piece of the last four inputs,
// and `weights` holds the taps of its four channels.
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

// Scales a key (part 1) to unit length, or a query (part 0) to length 1 / sqrt(DIM). Each lane
// holds one piece.
DEVICE void l2_normalize(float* v, int part) {
  const float squares = fmaf(v[3], v[3], fmaf(v[2], v[2], fmaf(v[1], v[1], v[0] * v[0])));
  const float scale = rsqrtf((lanes_sum(squares) + 1e-6f) * (part == 0 ? DIM : 1));
#pragma unroll
  for (int i = 0; i < 4; i++) v[i] *= scale;
}

// load_gates loads the two words that hold a head's decay gate and write gate. pair_gates then
// extracts the two gates as a pair of bf16. With CHANNEL_DECAY, a row has only the write gates.
constexpr int FIRST_WRITE_GATE = CHANNEL_DECAY ? 0 : VALUE_HEADS;

DEVICE void load_gates(u32* words, const u16* row, int head) {
  words[0] = CHANNEL_DECAY ? 0 : load_fresh((const u32*)row + head / 2);
  words[1] = load_fresh((const u32*)row + (FIRST_WRITE_GATE + head) / 2);
}

DEVICE u32 pair_gates(const u32* words, int head) {
  const u32 decay = words[0] >> head % 2 * 16;
  const u32 write = words[1] >> (FIRST_WRITE_GATE + head) % 2 * 16;
  return (decay & 0xffff) | write << 16;
}

// Returns log2 of the decay: the factor by which a token multiplies the head's state.
DEVICE float log2_kept(u32 gates, float log_rate, float rate_bias) {
  const float a = low_bf16(gates) + rate_bias;
  const float softplus = fmaxf(a, 0.f) + log1pf(fast_exp2(fabsf(a) * -LOG2_E));
  return fast_exp2(log_rate * LOG2_E) * softplus * -LOG2_E;
}

// The same for the four channels of a piece of decay gates, with CHANNEL_DECAY.
DEVICE void log2_kept(float* out, uint2 gates, float log_rate, float4 biases, float max_decay) {
  const float rate = fast_exp2(log_rate * LOG2_E);
  const float bias[4] = {biases.x, biases.y, biases.z, biases.w};
  unpack_piece(out, gates);
#pragma unroll
  for (int i = 0; i < 4; i++)
    out[i] = fast_sigmoid(rate * (out[i] + bias[i])) * (max_decay * -LOG2_E);
}

// Replaces a head's output by its RMS norm times its gate. LANES adjacent threads hold COUNT values
// each.
template <int LANES, int COUNT = DIM / LANES>
DEVICE void norm_and_gate(float* v, const float* z, const float* gain, float eps) {
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < COUNT; i++) squares = fmaf(v[i], v[i], squares);
  const float scale = rsqrtf(fmaf(lanes_sum<1, LANES>(squares), 1.f / DIM, eps));
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    v[i] = v[i] * scale * gain[i] * (SIGMOID ? fast_sigmoid(z[i]) : z[i] * fast_sigmoid(z[i]));
}
