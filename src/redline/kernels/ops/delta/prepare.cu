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
#include "state.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32, STRIP = CHUNK_TOKENS / WARPS;

struct Staged {
  KeyRecord records[CHUNK_TOKENS];
  float products[2][CHUNK_TOKENS][CHUNK_TOKENS + 4];  // Q Kᵀ and K Kᵀ
  float steps[GROUP][CHUNK_TOKENS], logs[GROUP][CHUNK_TOKENS], betas[GROUP][CHUNK_TOKENS];
};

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
      load_matrices(b, staged.records[(n + lane / 16) * 8 + lane % 8].key + 2 * k + lane / 8 % 2);
      mma(sums[n], a, b[0], b[1]), mma(sums[n + 1], a, b[2], b[3]);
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
        ValueRecord* value_records, int capacity) {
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
          ((uint2*)(staged.records + warp * STRIP + i))[piece] = pack_piece(mixed[i]);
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
          solves ? log2_kept(pair, log_rates[own_head], rate_biases[own_head]) : 0.f;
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
