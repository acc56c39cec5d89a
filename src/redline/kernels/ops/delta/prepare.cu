// The first half of the chunked gated delta rule, for prompt tokens: everything that needs no
// state. A block has one key head, and takes one chunk at a time. scan.cu is the second half.
//
// Let d[i][j] be the decay from token j to token i. Let R be the chunk's values minus what the old
// state predicts for them. The chunk then adds U = T R to the state, and its output is P U plus
// what the old state gives, where
//
//   P = d * (Q Kᵀ)       T = d * M       M = (β⁻¹ + A)⁻¹       A = strictly_lower(K Kᵀ)
//
// In this form, all value heads of a key head share Q Kᵀ and A. M is computed in tiles of 16 x 16.
// Those on the diagonal come from substitution in fp32, and the others from the tensor cores:
//
//   M[i][j] = -(M[i][j + 1] A[j + 1][j] + ... + M[i][i] A[i][j]) M[j][j]
//
// Similar keys make these sums cancel, so each operand is the sum of two bf16 numbers.
//
// With CHANNEL_DECAY, d is 1 in those formulas, and each channel's decay from j to i goes inside
// the two products instead. It is split into three factors: from j to the middle of j's tile, from
// there to the middle of i's tile, and from there to i. The outer two may run backwards in time,
// but by at most eight tokens, so the bound on a token's decay keeps them finite.
#include "records.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32, STRIP = CHUNK_TOKENS / WARPS;
constexpr int TILE = 16, TILES = CHUNK_TOKENS / TILE;
constexpr int PARTS = 2 + GROUP;  // what is convolved: queries, keys, and each head's values

// A row of a tile in two bf16 terms.
struct SplitRow {
  uint4 high[2], low[2];
};

// The odd pitches here spread eight rows over the memory banks.
struct Solving {
  struct {
    SplitRow tiles[TILES - 1];
    uint4 unused;
  } lower[CHUNK_TOKENS];                   // A's tiles below the diagonal
  float diagonal[CHUNK_TOKENS][TILE + 4];  // A's tiles on the diagonal
  struct {
    SplitRow tile;
    uint4 unused;
  } inverses[GROUP][CHUNK_TOKENS];  // M's tiles on the diagonal
};

struct Staged {
  u8 keys[HEAD_SLABS * SLAB_BYTES];  // as in a key head's records
  float4 taps[PARTS][4][32];
  // log2 of the decay from the chunk's start to a token, and the token's write gate.
  float logs[GROUP][CHUNK_TOKENS], betas[GROUP][CHUNK_TOKENS];
  union {
    Solving solving;
#if CHANNEL_DECAY
    float channel_logs[CHUNK_TOKENS][DIM];
#endif
  };
#if CHANNEL_DECAY
  // These keys are decayed to their tile's middle, and `keys` are decayed from it.
  u8 columns[2 * SLAB_BYTES];
  float middles[TILES][DIM];  // `channel_logs` at each tile's middle
#endif

  // A warp's 16 rows on their way out. They replace queries, and those of warps 0 to 3 their own.
  DEVICE u8* outgoing(int warp) {
    return keys + swizzled<KEY_ROWS>(CHUNK_TOKENS + warp % TILES * TILE, warp / TILES * 8);
  }
};

static_assert(sizeof(Staged) <= 90 * 1024);  // what gpu.py gives it

// The byte offset of this lane's piece of a token's row, in slabs of ROWS rows.
template <int ROWS>
DEVICE int piece_offset(int row) {
  return swizzled<ROWS>(row, threadIdx.x % 32 / 2) + threadIdx.x % 2 * 8;
}

// Writes this lane's piece for the warp's strip of tokens. The row's halves go to the slabs `first`
// and `first + step`.
DEVICE void write_strip(const Records& records, int first, int step, const Chunk& chunk, int strip,
                        const uint2* pieces) {
  u8* to = records.row(first + threadIdx.x % 32 / 16 * step, chunk.token + strip);
  // The last term is 0. It keeps the compiler from holding the eight offsets across chunks.
  const u32 column = threadIdx.x % 16 / 2 + (chunk.tokens >> 31);
  auto write = [&](int count) {
#pragma unroll
    for (int i = 0; i < STRIP; i++)
      if (i < count)
        *(uint2*)(to + (swizzled<CHUNK_TOKENS>(i, column) + threadIdx.x % 2 * 8)) = pieces[i];
  };
  chunk.tokens == CHUNK_TOKENS ? write(STRIP) : write(chunk.tokens - strip);
}

#if CHANNEL_DECAY
// Fills in `channel_logs`, `middles` and `decays`.
DEVICE void sum_decays(Staged& staged, const Chunk& chunk, int head, const WideGates& wide,
                       float log_rate, const float* rate_biases, Decays& decays) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * STRIP;
  const float4 biases = ((const float4*)rate_biases)[head * 32 + lane];
  uint2 gates[STRIP];
#pragma unroll
  for (int i = 0; i < STRIP; i++)
    gates[i] = load_fresh(wide.decays(chunk.token + min(first + i, chunk.tokens - 1), head) + lane);
#pragma unroll
  for (int i = 0; i < STRIP; i++) {
    float steps[4] = {};
    if (first + i < chunk.tokens) log2_kept(steps, gates[i], log_rate, biases, wide.max_decay);
    store_floats<4>(staged.channel_logs[first + i] + 4 * lane, steps);
  }
  __syncthreads();
  if (threadIdx.x < DIM) {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS; i++) {
      staged.channel_logs[i][threadIdx.x] = sum += staged.channel_logs[i][threadIdx.x];
      if (i % TILE == TILE / 2 - 1) staged.middles[i / TILE][threadIdx.x] = sum;
    }
    decays.channels[threadIdx.x] = fast_exp2(sum);
  }
  __syncthreads();
}

// A lane's piece of a query or key, times its channels' decay from one token to another. A null
// `from` stands for the chunk's start.
DEVICE uint2 decayed(const float* v, const float* from, const float* to) {
  const float4 a = from ? ((const float4*)from)[threadIdx.x % 32] : float4{},
               b = ((const float4*)to)[threadIdx.x % 32];
  const float out[4] = {v[0] * fast_exp2(b.x - a.x), v[1] * fast_exp2(b.y - a.y),
                        v[2] * fast_exp2(b.z - a.z), v[3] * fast_exp2(b.w - a.w)};
  return pack_piece(out);
}

// Decays an mma's A operand, which starts at `channel`, from one tile's middle to another's.
DEVICE void decay_operand(u32* out, const u32* a, const float* from, const float* to, int channel) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int c = channel + 8 * half + threadIdx.x % 4 * 2;
    const float low = fast_exp2(to[c] - from[c]), high = fast_exp2(to[c + 1] - from[c + 1]);
#pragma unroll
    for (int i = 2 * half; i < 2 * half + 2; i++)
      out[i] = to_bf16x2(low_bf16(a[i]) * low, high_bf16(a[i]) * high);
  }
}
#endif

// Where the convolution's inputs are.
struct Inputs {
  const uint2* pieces;
  int pitch;
  States states;
  int first_head;

  DEVICE int head(int part) const { return first_head + max(part - 2, 0); }
  DEVICE static int piece(int part, int lane) { return min(part, 2) * 32 + lane; }
};

// One piece of a strip of tokens, and of the TAPS tokens before it. It is 0 outside the prompt.
struct Window {
  uint2 tokens[TAPS + STRIP];

  DEVICE void load(const Inputs& inputs, const Chunk& chunk, int strip, int part) {
    const int head = inputs.head(part), piece = Inputs::piece(part, threadIdx.x % 32);
    const u8* from = (const u8*)(inputs.pieces + layer_piece(head, piece) +
                                 (long long)(chunk.token + strip - TAPS) * inputs.pitch);
#pragma unroll
    for (int i = 0; i < TAPS + STRIP; i++) {
      const bool exists = i - TAPS < chunk.tokens - strip && (i >= TAPS || chunk.earlier + strip);
      tokens[i] = exists ? load_fresh((const uint2*)(from + (u32)(8 * i * inputs.pitch))) : uint2{};
    }
    if (chunk.earlier || strip || !chunk.position) return;
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++)
      tokens[tap] = load_fresh(inputs.states.past(chunk.table, head, tap, piece));
  }
};

// Convolves a part for the warp's strip and writes its records. It stages queries and keys too.
DEVICE void convolve_strip(Staged& staged, const Window& window, const Records& records,
                           const Chunk& chunk, int key_head, int strip, int part) {
  float4 weights[4];
#pragma unroll
  for (int i = 0; i < 4; i++) weights[i] = staged.taps[part][i][threadIdx.x % 32];
  float mixed[STRIP][4];
  uint2 pieces[STRIP];
#pragma unroll
  for (int i = 0; i < STRIP; i++) convolve(mixed[i], window.tokens + i, weights);
  if (part >= 2) {
#pragma unroll
    for (int i = 0; i < STRIP; i++) pieces[i] = pack_piece(mixed[i]);
    return write_strip(records, Records::values(key_head * GROUP + part - 2), 1, chunk, strip,
                       pieces);
  }
  [[maybe_unused]] uint2 ends[STRIP] = {};
  u8* rows = staged.keys + (1 - part) * SLAB_BYTES + strip * ROW_BYTES;
#pragma unroll
  for (int i = 0; i < STRIP; i++) {
    l2_normalize(mixed[i], part);
#if CHANNEL_DECAY
    const float* own = staged.channel_logs[strip + i];
    pieces[i] = decayed(mixed[i], nullptr, own);
    *(uint2*)(rows + piece_offset<KEY_ROWS>(i)) =
        decayed(mixed[i], staged.middles[strip / TILE], own);
    if (part == 0) continue;
    ends[i] = decayed(mixed[i], own, staged.channel_logs[CHUNK_TOKENS - 1]);
    *(uint2*)(staged.columns + strip * ROW_BYTES + piece_offset<CHUNK_TOKENS>(i)) =
        decayed(mixed[i], own, staged.middles[strip / TILE]);
#else
    *(uint2*)(rows + piece_offset<KEY_ROWS>(i)) = pieces[i] = pack_piece(mixed[i]);
#endif
  }
  write_strip(records, Records::keys(key_head) + 1 - part, 2, chunk, strip, pieces);
#if CHANNEL_DECAY
  if (part == 1) write_strip(records, Records::ends(key_head), 1, chunk, strip, ends);
#endif
}

// A warp fills in a head's `logs`, `betas` and `decays`. Lane i has the gates of the tokens i and
// 32 + i. Tokens past the chunk's end keep all of the state and add nothing.
DEVICE void sum_gates(Staged& staged, const u32 (*words)[2], int tokens, int head, float log_rate,
                      float rate_bias, Decays& decays) {
  const int lane = threadIdx.x % 32, member = head % GROUP;
  [[maybe_unused]] float logs[2], total = 0.f;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int token = 32 * half + lane;
    const u32 pair = pair_gates(words[half], head);
    staged.betas[member][token] = token < tokens ? fast_sigmoid(high_bf16(pair)) : 0.f;
    if (CHANNEL_DECAY) continue;
    const float step = token < tokens ? log2_kept(pair, log_rate, rate_bias) : 0.f;
    staged.logs[member][token] = logs[half] = total + lanes_prefix_sum(step);
    total = __shfl_sync(ALL_LANES, logs[half], 31);
  }
#if !CHANNEL_DECAY
#pragma unroll
  for (int half = 0; half < 2; half++) {
    decays.until[32 * half + lane] = fast_exp2(logs[half]);
    decays.after[32 * half + lane] = fast_exp2(total - logs[half]);
  }
#endif
}

// A warp computes a row of tiles of Q Kᵀ or K Kᵀ, up to the diagonal.
DEVICE void multiply(float (*sums)[8], const Staged& staged, bool of_queries, int row) {
  const int lane = threadIdx.x % 32, own = of_queries * CHUNK_TOKENS + row * TILE + lane % 16;
#pragma unroll
  for (int k = 0; k < DIM / 16; k++) {
    u32 a[4], b[4];
    load_matrices(a, staged.keys + swizzled<KEY_ROWS>(own, 2 * k + lane / 16));
#pragma unroll
    for (int j = 0; j < TILES; j++) {
      if (j > row) continue;
      const int key = j * TILE + lane / 16 * 8 + lane % 8, chunk = 2 * k + lane / 8 % 2;
#if CHANNEL_DECAY
      u32 c[4];
      decay_operand(c, a, staged.middles[j], staged.middles[row], 16 * k);
      load_matrices(b, staged.columns + swizzled<CHUNK_TOKENS>(key, chunk));
      mma_tile(sums[j], c, b);
#else
      load_matrices(b, staged.keys + swizzled<KEY_ROWS>(key, chunk));
      mma_tile(sums[j], a, b);
#endif
    }
  }
}

// A warp multiplies a row of tiles by d, and writes its lower triangle to a slab, with zeros above.
DEVICE void write_tiles(const float (*tiles)[8], int row, const float* logs, u8* outgoing,
                        const Records& records, int slab, const Chunk& chunk) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < TILES; j++) {
    u32 words[4] = {};
    if (j <= row) {
      float kept[8];
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const int to = row * TILE + tile_row(i), from = j * TILE + tile_column(i);
        const float decay = CHANNEL_DECAY ? 1.f : fast_exp2(logs[to] - logs[from]);
        kept[i] = from <= to ? tiles[j][i] * decay : 0.f;
      }
      to_operand(words, kept);
    }
    store_matrices(outgoing + swizzled<TILE>(lane % 16, 2 * j + lane / 16), words);
  }
  __syncwarp();
  uint4* to = (uint4*)records.row(slab, chunk.token + row * TILE);
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (row * TILE + 4 * i + lane / 8 < chunk.tokens)
      to[32 * i + lane] = ((const uint4*)outgoing)[32 * i + lane];
  __syncwarp();
}

// Eight numbers, each as the sum of two bf16. As a tile, a lane gives the address of row lane % 16.
struct Split {
  u32 high[4], low[4];

  DEVICE void set(const float* v) {
    to_operand(high, v);
#pragma unroll
    for (int i = 0; i < 4; i++)
      low[i] = to_bf16x2(v[2 * i] - low_bf16(high[i]), v[2 * i + 1] - high_bf16(high[i]));
  }

  DEVICE void get(float* v) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      v[2 * i] = low_bf16(high[i]) + low_bf16(low[i]);
      v[2 * i + 1] = high_bf16(high[i]) + high_bf16(low[i]);
    }
  }

  DEVICE void load_tile(const SplitRow& row) {
    const int half = threadIdx.x % 32 / 16;
    load_matrices(high, row.high + half), load_matrices(low, row.low + half);
  }

  DEVICE void store_tile(SplitRow& row) const {
    const int half = threadIdx.x % 32 / 16;
    store_matrices(row.high + half, high), store_matrices(row.low + half, low);
  }

  // sums += this tile times another. The product of the two low terms is too small to count.
  DEVICE void multiply(float* sums, const SplitRow& row) const {
    const int half = threadIdx.x % 32 / 16;
    Split b;
    load_matrices_transposed(b.high, row.high + half);
    load_matrices_transposed(b.low, row.low + half);
    mma_tile(sums, low, b.high), mma_tile(sums, high, b.low), mma_tile(sums, high, b.high);
  }
};

// A warp stages a row of A's tiles, and computes each head's tile of M on the diagonal there. A
// lane solves for one row of such a tile.
DEVICE void invert_diagonal(Staged& staged, const float (*tiles)[8], int row) {
  Solving& solving = staged.solving;
  const int first = row * TILE, own = threadIdx.x % TILE;
#pragma unroll
  for (int j = 0; j < TILES; j++) {
    if (j == row) {
#pragma unroll
      for (int i = 0; i < 8; i++)
        solving.diagonal[first + tile_row(i)][tile_column(i)] = tiles[j][i];
    } else if (j < TILES - 1 && j < row) {
      Split split;
      split.set(tiles[j]), split.store_tile(solving.lower[first + own].tiles[j]);
    }
  }
  __syncwarp();
#pragma unroll 1
  for (int member = threadIdx.x % 32 / TILE; member < GROUP; member += 2) {
    float solved[TILE];
#pragma unroll
    for (int k = 0; k < TILE; k++) solved[k] = k == own;
#pragma unroll
    for (int k = TILE - 1; k >= 0; k--) {
      solved[k] *= staged.betas[member][first + k];
#pragma unroll
      for (int c = 0; c < k; c += 4) {
        const float4 v = *(const float4*)&solving.diagonal[first + k][c];
        const float a[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
          if (c + i < k) solved[c + i] = fmaf(-solved[k], a[i], solved[c + i]);
      }
    }
    SplitRow& to = solving.inverses[member][first + own].tile;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      Split s;
      s.set(solved + 8 * half);
      to.high[half] = make_uint4(s.high[0], s.high[1], s.high[2], s.high[3]);
      to.low[half] = make_uint4(s.low[0], s.low[1], s.low[2], s.low[3]);
    }
  }
}

// A warp computes a row of a head's tiles of M, from the diagonal to the left. `tiles` starts as 0.
DEVICE void solve(float (*tiles)[8], const Solving& solving, int member, int row) {
  const int own = threadIdx.x % TILE;
  Split solved[TILES];
#pragma unroll
  for (int j = TILES - 1; j >= 0; j--) {
    const SplitRow& inverse = solving.inverses[member][j * TILE + own].tile;
    if (j == row) {
      solved[j].load_tile(inverse), solved[j].get(tiles[j]);
    } else if (j < TILES - 1 && j < row) {
      float sums[8] = {};
#pragma unroll
      for (int k = TILES - 1; k > j; k--)
        if (k <= row) solved[k].multiply(sums, solving.lower[k * TILE + own].tiles[j]);
#pragma unroll
      for (int i = 0; i < 8; i++) sums[i] = -sums[i];
      Split negated;
      negated.set(sums), negated.multiply(tiles[j], inverse), solved[j].set(tiles[j]);
    }
  }
}

// The grid is a multiple of KEY_HEADS.
KERNEL(THREADS, 2)
prepare(const uint2* pieces, const u16* gates, const float4* conv, const float* log_rates,
        const float* rate_biases, int input_pitch, int gate_pitch, States states,
        const Chunk* chunks, const int* chunk_count, Records records, WideGates wide) {
  DYNAMIC_SHARED(shared);
  Staged& staged = *(Staged*)shared;
  const int lane = threadIdx.x % 32, warp = warp_index(), strip = warp * STRIP;
  const int key_head = blockIdx.x % KEY_HEADS, first_head = key_head * GROUP;
  const int count = load_fresh(chunk_count), step = gridDim.x / KEY_HEADS;
  const Inputs inputs = {pieces, input_pitch, states, first_head};
  int index = blockIdx.x / KEY_HEADS;
  if (warp < PARTS && index < count) {
    const float4* from = conv + 4 * layer_piece(inputs.head(warp), Inputs::piece(warp, lane));
#pragma unroll
    for (int i = 0; i < 4; i++) staged.taps[warp][i][lane] = from[i];
  }
  const int gated_head = first_head + min(warp, GROUP - 1);  // whose gates this warp sums
  const float log_rate = log_rates[gated_head], rate_bias = rate_biases[gated_head];
  pdl_wait();
  pdl_release();
  if (index >= count) return;

  // Each part's inputs are requested while the part before is convolved.
  Chunk next = chunks[index];
  Window window;
  window.load(inputs, next, strip, 0);
  for (; index < count; index += step) {
    const Chunk chunk = next;
    next = chunks[min(index + step, count - 1)];
    Decays& decays = records.decays[(size_t)index * VALUE_HEADS + gated_head];
    u32 gate_words[2][2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const size_t token = chunk.token + min(32 * half + lane, chunk.tokens - 1);
      if (warp < GROUP) load_gates(gate_words[half], gates + token * gate_pitch, gated_head);
    }
    __syncthreads();
#if CHANNEL_DECAY
    sum_decays(staged, chunk, key_head, wide, log_rate, rate_biases, decays);
#endif
#pragma unroll 1
    for (int part = 0; part < PARTS; part++) {
      const Window current = window;
      const bool more = part + 1 < PARTS;
      const Chunk from = {more ? chunk.token : next.token, more ? chunk.tokens : next.tokens,
                          more ? chunk.table : next.table, more ? chunk.position : next.position,
                          more ? chunk.earlier : next.earlier};
      window.load(inputs, from, strip, more ? part + 1 : 0);
      convolve_strip(staged, current, records, chunk, key_head, strip, part);
    }
    if (warp < GROUP)
      sum_gates(staged, gate_words, chunk.tokens, gated_head, log_rate, rate_bias, decays);
    __syncthreads();

    // Warps w and w + 4 share a scheduler, so one gets a long row of tiles and the other a short
    // one.
    const int row = warp < TILES ? warp : WARPS - 1 - warp;
    float products[TILES][8] = {};
    multiply(products, staged, warp < TILES, row);
    if (warp < TILES) {
#pragma unroll 1
      for (int member = 0; member < GROUP; member++)
        write_tiles(products, row, staged.logs[member], staged.outgoing(warp), records,
                    Records::values(first_head + member) + P_SLAB, chunk);
    } else {
      invert_diagonal(staged, products, row);
    }
    __syncthreads();

#pragma unroll 1
    for (int task = warp; task < TILES * GROUP; task += WARPS) {
      const int member = task % GROUP, turn = task / GROUP;
      const int row = turn < 2 ? 3 - turn : turn - 2;  // 3, 2, 0, 1 evens out the warps' loads
      float tiles[TILES][8] = {};
      solve(tiles, staged.solving, member, row);
      write_tiles(tiles, row, staged.logs[member], staged.outgoing(warp), records,
                  Records::values(first_head + member) + T_SLAB, chunk);
    }
  }
}
