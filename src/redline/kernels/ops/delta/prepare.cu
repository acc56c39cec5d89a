// The first half of the chunked gated delta rule, for prompt tokens: everything that needs no
// state. A block takes one chunk and one key head at a time. scan.cu is the second half.
//
// Let d[i][j] be the decay from token j to token i. Let R be the chunk's values minus what the old
// state predicts for them. The chunk then adds U = T R to the state, and its output is P U plus
// what the old state gives, where
//
//   P = d * (Q Kᵀ)       T = d * (I + β strictly_lower(K Kᵀ))⁻¹ β
//
// In this form, all value heads of a key head share Q Kᵀ and K Kᵀ. Each thread computes one column
// of the inverse, in fp32.
//
// With CHANNEL_DECAY, d is 1 in those formulas, and each channel's decay from j to i goes inside
// the two products instead. It is split into three factors: from j to the middle of j's tile of 16
// tokens, from there to the middle of i's tile, and from there to i. The outer two may run
// backwards in time, but by at most eight tokens, so the bound on a token's decay keeps them
// finite.
#include "state.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32, STRIP = CHUNK_TOKENS / WARPS;
constexpr int TILE = 16, TILES = CHUNK_TOKENS / TILE;

struct Staged {
  KeyRecord records[CHUNK_TOKENS];
  float products[2][CHUNK_TOKENS][CHUNK_TOKENS + 4];  // Q Kᵀ and K Kᵀ
  float steps[GROUP][CHUNK_TOKENS], logs[GROUP][CHUNK_TOKENS], betas[GROUP][CHUNK_TOKENS];
#if CHANNEL_DECAY
  // These keys are decayed to their tile's middle, and `records` are decayed from it.
  EndRecord columns[CHUNK_TOKENS];
  float middles[TILES][DIM];  // `decays` at each tile's middle

  // log2 of each channel's decay from the chunk's start to a token, until `products` is written.
  DEVICE float* decays(int token) { return (float*)products + token * DIM; }
#endif
};

#if CHANNEL_DECAY
// Fills in `decays` and `middles`, and stores the whole chunk's decay in `kept`.
DEVICE void sum_decays(Staged& staged, const Chunk& chunk, int head, const WideGates& wide,
                       float log_rate, const float* rate_biases, float* kept) {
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
    store_floats<4>(staged.decays(first + i) + 4 * lane, steps);
  }
  __syncthreads();
  if (threadIdx.x < DIM) {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS; i++) {
      staged.decays(i)[threadIdx.x] = sum += staged.decays(i)[threadIdx.x];
      if (i % TILE == TILE / 2 - 1) staged.middles[i / TILE][threadIdx.x] = sum;
    }
    kept[threadIdx.x] = fast_exp2(sum);
  }
  __syncthreads();
}

// A lane's piece of a query or key, times its channels' decay from one token to another.
DEVICE uint2 decayed(const float* v, const float* from, const float* to) {
  const float4 a = ((const float4*)from)[threadIdx.x % 32],
               b = ((const float4*)to)[threadIdx.x % 32];
  const float out[4] = {v[0] * fast_exp2(b.x - a.x), v[1] * fast_exp2(b.y - a.y),
                        v[2] * fast_exp2(b.z - a.z), v[3] * fast_exp2(b.w - a.w)};
  return pack_piece(out);
}

// Stages a token's query (part 0) or key (part 1), and stores a key in `end`. It leaves `v` decayed
// from the chunk's start.
DEVICE void stage_decayed(Staged& staged, float* v, int part, int token, EndRecord* end) {
  const int lane = threadIdx.x % 32;
  const float *own = staged.decays(token), *middle = staged.middles[token / TILE];
  ((uint2*)(staged.records + token))[part * 32 + lane] = decayed(v, middle, own);
  if (part) ((uint2*)(staged.columns + token))[lane] = decayed(v, own, middle);
  if (part && end) ((uint2*)end)[lane] = decayed(v, own, staged.decays(CHUNK_TOKENS - 1));
  const float4 logs = ((const float4*)own)[lane];
  v[0] *= fast_exp2(logs.x), v[1] *= fast_exp2(logs.y);
  v[2] *= fast_exp2(logs.z), v[3] *= fast_exp2(logs.w);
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

// A warp computes 16 rows of Q Kᵀ (kind 0) or K Kᵀ (kind 1).
DEVICE void multiply(Staged& staged, int kind, int first_row) {
  const int lane = threadIdx.x % 32;
  float sums[CHUNK_TOKENS / 8][4] = {};
#pragma unroll
  for (int k = 0; k < DIM / 16; k++) {
    u32 a[4], b[4];
    const KeyRecord& mine = staged.records[first_row + lane % 16];
    load_matrices(a, (kind ? mine.key : mine.query) + 2 * k + lane / 16);
#pragma unroll
    for (int n = 0; n < CHUNK_TOKENS / 8; n += 2) {
#if CHANNEL_DECAY
      if (8 * n > first_row) continue;
      u32 c[4];
      decay_operand(c, a, staged.middles[n / 2], staged.middles[first_row / TILE], 16 * k);
      load_matrices(b, staged.columns[(n + lane / 16) * 8 + lane % 8].key + 2 * k + lane / 8 % 2);
      mma(sums[n], c, b[0], b[1]), mma(sums[n + 1], c, b[2], b[3]);
#else
      load_matrices(b, staged.records[(n + lane / 16) * 8 + lane % 8].key + 2 * k + lane / 8 % 2);
      mma(sums[n], a, b[0], b[1]), mma(sums[n + 1], a, b[2], b[3]);
#endif
    }
  }
#pragma unroll
  for (int n = 0; n < CHUNK_TOKENS / 8; n++)
#pragma unroll
    for (int i = 0; i < 4; i++)
      staged.products[kind][first_row + lane / 4 + i / 2 * 8][8 * n + lane % 4 * 2 + i % 2] =
          sums[n][i];
}

// Computes column j of T, by forward substitution, and column j of P.
DEVICE void solve(ValueRecord& record, const Staged& staged, int member, int j) {
  const float *logs = staged.logs[member], *betas = staged.betas[member];
  const float own_log = logs[j], own_beta = betas[j];
  float inverse[CHUNK_TOKENS];
#pragma unroll
  for (int base = 0; base < CHUNK_TOKENS; base += 8) {
    float solved[8], mixed[8];
#pragma unroll
    for (int i = base; i < base + 8; i++) {
      float sums[2] = {};
#pragma unroll
      for (int l = 0; l < i; l += 4) {
        const float4 v = *(const float4*)&staged.products[1][i][l];
        const float row[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int c = 0; c < 4; c++)
          if (l + c < i) sums[c % 2] = fmaf(row[c], inverse[l + c], sums[c % 2]);
      }
      inverse[i] = fmaf(-betas[i], sums[0] + sums[1], i == j ? 1.f : 0.f);
      const float kept = i >= j ? fast_exp2(logs[i] - own_log) : 0.f;
      solved[i - base] = inverse[i] * kept * own_beta;
      mixed[i - base] = staged.products[0][i][j] * kept;
    }
    record.solve[base / 8] = pack_bf16x8(solved), record.mix[base / 8] = pack_bf16x8(mixed);
  }
  *(float4*)&record.kept_until =
      make_float4(fast_exp2(own_log), fast_exp2(logs[CHUNK_TOKENS - 1] - own_log), 0.f, 0.f);
}

KERNEL(THREADS, 2)
prepare(const uint2* inputs, const u16* gates, const float4* conv, const float* log_rates,
        const float* rate_biases, int input_pitch, int gate_pitch, float* arena, const int* tables,
        int pages, int page_chunks, int table_pages, int first_matrix, int first_tail,
        int tail_floats, const Chunk* chunks, const int* count, KeyRecord* key_records,
        ValueRecord* value_records, int capacity, WideGates wide, Ends ends) {
  DYNAMIC_SHARED(shared);
  Staged& staged = *(Staged*)shared;
  const States states = {arena,       tables,       pages,      page_chunks,
                         table_pages, first_matrix, first_tail, tail_floats};
  const int lane = threadIdx.x % 32, warp = warp_index(), items = load_fresh(count) * KEY_HEADS;
  const int member = threadIdx.x / CHUNK_TOKENS, column = threadIdx.x % CHUNK_TOKENS;
  pdl_wait();
  pdl_release();

  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const Chunk chunk = chunks[item / KEY_HEADS];
    const int key_head = item % KEY_HEADS, first_head = key_head * GROUP;
    KeyRecord* keys = key_records + (size_t)key_head * capacity + chunk.token;
    auto values = [&](int head) { return value_records + (size_t)head * capacity + chunk.token; };

    const int own_head = first_head + min(member, GROUP - 1);
    const size_t own_token = chunk.token + min(column, chunk.tokens - 1);
    u32 gate_words[2];
    load_gates(gate_words, gates + own_token * gate_pitch, own_head);
#if CHANNEL_DECAY
    EndRecord* end_keys = ends.records + (size_t)key_head * capacity + chunk.token;
    sum_decays(staged, chunk, key_head, wide, log_rates[key_head], rate_biases,
               ends.kept + (size_t)item * DIM);
#endif

#pragma unroll 1
    for (int part = 0; part < 2 + GROUP; part++) {  // queries, keys, and each head's values
      const int head = first_head + max(part - 2, 0), piece = min(part, 2) * 32 + lane;
      const int layer_index = layer_piece(head, piece);
      uint2 window[TAPS + STRIP];
      float4 weights[4];
#pragma unroll
      for (int i = 0; i < TAPS + STRIP; i++) {
        const int offset = min(warp * STRIP + i - TAPS, chunk.tokens - 1);
        const uint2* from = inputs + (long long)(chunk.token + offset) * input_pitch + layer_index;
        const bool before = i < TAPS && offset + chunk.earlier < 0;
        if (before) from = states.past(chunk.table, head, TAPS + offset, piece);
        window[i] = before && !chunk.position ? make_uint2(0, 0) : load_fresh(from);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) weights[i] = conv[layer_index * 4 + i];
      float mixed[STRIP][4];
#pragma unroll
      for (int i = 0; i < STRIP; i++) convolve(mixed[i], window + i, weights);
      if (part < 2) {
#pragma unroll
        for (int i = 0; i < STRIP; i++) {
          l2_normalize(mixed[i], part);
#if CHANNEL_DECAY
          const int token = warp * STRIP + i;
          stage_decayed(staged, mixed[i], part, token,
                        token < chunk.tokens ? end_keys + token : nullptr);
#else
          ((uint2*)(staged.records + warp * STRIP + i))[piece] = pack_piece(mixed[i]);
#endif
        }
      }
      uint2* to = part < 2 ? (uint2*)keys + piece : (uint2*)values(head)->value + lane;
#pragma unroll
      for (int i = 0; i < STRIP; i++)
        if (warp * STRIP + i < chunk.tokens)
          to[(warp * STRIP + i) * (RECORD_BYTES / 8)] = pack_piece(mixed[i]);
    }

    // Tokens past the chunk's end keep all of the state and add nothing.
    const bool solves = member < GROUP && column < chunk.tokens;
    if (member < GROUP) {
      const u32 pair = pair_gates(gate_words, own_head);
      staged.steps[member][column] =
          solves && !CHANNEL_DECAY ? log2_kept(pair, log_rates[own_head], rate_biases[own_head])
                                   : 0.f;
      staged.betas[member][column] = solves ? fast_sigmoid(high_bf16(pair)) : 0.f;
    }
    __syncthreads();

    multiply(staged, warp / 4, warp % 4 * 16);
    if (member < GROUP) {
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < CHUNK_TOKENS; i++) sum += i <= column ? staged.steps[member][i] : 0.f;
      staged.logs[member][column] = sum;
    }
    __syncthreads();
    if (solves) solve(values(first_head + member)[column], staged, member, column);
    __syncthreads();
  }
}
