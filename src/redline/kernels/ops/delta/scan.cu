// The second half of the chunked gated delta rule: carries one head's state through a prompt, one
// chunk after another. prepare.cu has the formulas.
//
// All matrices are transposed. The state and each intermediate result are then the tensor cores' A
// operand, and never leave their registers. Eight warps take 16 value dimensions each, and are
// independent of each other. One warp streams in the records, and three warps norm and gate the
// outputs.
//
// A chunk takes two stages of the ring: its key records, and its value records. With CHANNEL_DECAY
// it takes a third, for its end records and then its decays.
#include "ring.cuh"
#include "state.cuh"

constexpr int WARPS = 8, FINISHERS = 3, THREADS = (WARPS + 1 + FINISHERS) * 32;
constexpr int STAGE_BYTES = CHUNK_TOKENS * RECORD_BYTES;
constexpr int OUTPUT_PITCH = DIM * 2 + 16, OUTPUT_BYTES = CHUNK_TOKENS * OUTPUT_PITCH;
constexpr int TILES = CHUNK_TOKENS / 8, END_BYTES = CHUNK_TOKENS * sizeof(EndRecord);

// Converts two adjacent tiles of accumulators into an mma's A operand.
DEVICE void to_operand(u32* a, const float* first, const float* second) {
  a[0] = to_bf16x2(first[0], first[1]), a[1] = to_bf16x2(first[2], first[3]);
  a[2] = to_bf16x2(second[0], second[1]), a[3] = to_bf16x2(second[2], second[3]);
}

// sums += a times the rows of 16 tokens, skipping the tiles before `first`. `row` is the row of
// token lane % 16.
template <int COUNT>
DEVICE void add_product(float (*sums)[4], const u32* a, const uint4* row, int first) {
#pragma unroll
  for (int n = 0; n < COUNT; n += 2) {
    if (n < first) continue;
    u32 b[4];
    load_matrices_transposed(b, row + n + threadIdx.x % 32 / 16);
    mma(sums[n], a, b[0], b[1]), mma(sums[n + 1], a, b[2], b[3]);
  }
}

DEVICE void take_chunk(Matrix& state, int tokens, Ring& ring, const u8* stages, Ring& handover,
                       u8* all_outputs) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, pair = lane % 4 * 2;
  float predicted[TILES][4] = {}, outputs[TILES][4] = {};
  const KeyRecord* keys = (const KeyRecord*)(stages + ring.stage * STAGE_BYTES);
  u64* keys_empty = ring.empty();
  ring.wait_full(), ring.advance();
#pragma unroll
  for (int k = 0; k < DIM / 16; k++) {
    u32 a[4], b[4];
    to_operand(a, state.cells[2 * k], state.cells[2 * k + 1]);
#pragma unroll
    for (int n = 0; n < TILES; n += 2) {
      const KeyRecord& record = keys[(n + lane / 16) * 8 + lane % 8];
      load_matrices(b, record.key + 2 * k + lane / 8 % 2);
      mma(predicted[n], a, b[0], b[1]), mma(predicted[n + 1], a, b[2], b[3]);
      load_matrices(b, record.query + 2 * k + lane / 8 % 2);
      mma(outputs[n], a, b[0], b[1]), mma(outputs[n + 1], a, b[2], b[3]);
    }
  }
  if (CHANNEL_DECAY) release_stage(keys_empty);

  const ValueRecord* values = (const ValueRecord*)(stages + ring.stage * STAGE_BYTES);
  u32 operands[TILES / 2][4];
  ring.wait_full();
#pragma unroll
  for (int n = 0; n < TILES; n += 2) {
    u32 v[4];
    load_matrices_transposed(
        v, values[(n + lane / 16) * 8 + lane % 8].value + 2 * warp + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int tile = n + i / 4;
      const float kept = values[8 * tile + pair + i % 2].kept_until;
      const float value = i % 2 ? high_bf16(v[i / 2]) : low_bf16(v[i / 2]);
      predicted[tile][i % 4] = fmaf(-kept, predicted[tile][i % 4], value);
      outputs[tile][i % 4] *= kept;
    }
    to_operand(operands[n / 2], predicted[n], predicted[n + 1]);
  }
  float added[TILES][4] = {};
#pragma unroll
  for (int n = 0; n < TILES; n += 2)
    add_product<TILES>(added, operands[n / 2], values[8 * n + lane % 16].solve, n);
#pragma unroll
  for (int n = 0; n < TILES; n += 2) {
    u32 a[4];
    to_operand(a, added[n], added[n + 1]);
    add_product<TILES>(outputs, a, values[8 * n + lane % 16].mix, n);
#pragma unroll
    for (int i = 0; i < 8; i++)
      added[n + i / 4][i % 4] *= values[8 * (n + i / 4) + pair + i % 2].kept_after;
    to_operand(operands[n / 2], added[n], added[n + 1]);
  }
  const float kept = values[tokens - 1].kept_until;
  release_stage(ring.empty()), ring.advance();

  u8* to = all_outputs + handover.stage * OUTPUT_BYTES + lane / 4 * OUTPUT_PITCH +
           (warp * 16 + pair) * 2;
  handover.wait_empty();
#pragma unroll
  for (int i = 0; i < 2 * TILES; i++) {
    const float* two = outputs[i / 2] + i % 2 * 2;
    *(u32*)(to + i / 2 * 8 * OUTPUT_PITCH + i % 2 * 16) =
        transpose_matrix(to_bf16x2(two[0], two[1]));
  }
  warp_arrive(handover.full()), handover.advance();

  if (CHANNEL_DECAY) {
    const EndRecord* ends = (const EndRecord*)(stages + ring.stage * STAGE_BYTES);
    const float* decays = (const float*)(ends + CHUNK_TOKENS);
    float own[DIM / 4];
    ring.wait_full();
#pragma unroll
    for (int i = 0; i < DIM / 4; i++) own[i] = decays[i / 2 * 8 + pair + i % 2];
    state.decay(own);
#pragma unroll
    for (int n = 0; n < TILES; n += 2)
      add_product<DIM / 8>(state.cells, operands[n / 2], ends[8 * n + lane % 16].key, 0);
    release_stage(ring.empty()), ring.advance();
    return;
  }
#pragma unroll
  for (int i = 0; i < DIM / 2; i++) state.cells[i / 4][i % 4] *= kept;
#pragma unroll
  for (int n = 0; n < TILES; n += 2)
    add_product<DIM / 8>(state.cells, operands[n / 2], keys[8 * n + lane % 16].key, 0);
  release_stage(keys_empty);
}

// Norms, gates and writes a chunk's outputs. Half a warp takes each token.
DEVICE void finish_chunk(const Chunk& chunk, const uint2* z, int input_pitch, uint4* out,
                         const float* gain, float eps, Ring& handover, const u8* all_outputs) {
  constexpr int AT_ONCE = FINISHERS * 2, ROUNDS = (CHUNK_TOKENS + AT_ONCE - 1) / AT_ONCE;
  const int first = threadIdx.x / 16 - (WARPS + 1) * 2, part = threadIdx.x % 16;
  uint4 gates[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const size_t token = chunk.token + min(first + round * AT_ONCE, chunk.tokens - 1);
    gates[round] = load_fresh((const uint4*)(z + token * input_pitch) + part);
  }
  handover.wait_full();
  const u8* outputs = all_outputs + handover.stage * OUTPUT_BYTES;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const int token = first + round * AT_ONCE;
    float v[8], gate[8];
    unpack_bf16x8(v, ((const uint4*)(outputs + min(token, CHUNK_TOKENS - 1) * OUTPUT_PITCH))[part]);
    unpack_bf16x8(gate, gates[round]);
    norm_and_gate<16>(v, gate, gain, eps);
    if (token < chunk.tokens)
      out[(size_t)(chunk.token + token) * VALUE_HEADS * 16 + part] = pack_bf16x8(v);
  }
  warp_arrive(handover.empty()), handover.advance();
}

// Writes the state after a chunk to `table`. After a very short prompt, some of the convolution's
// old inputs remain, so each thread reads its piece of them before it writes.
DEVICE void save(const Matrix& state, const Chunk& chunk, int head, int table, const States& states,
                 const uint2* inputs, int input_pitch) {
  state.store(states.matrix(table, head));
  if (threadIdx.x == PIECES) *states.count(table, head) = 0;
  if (threadIdx.x >= CONV_PIECES) return;
  uint2 past[TAPS];
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) {
    const int offset = chunk.tokens - TAPS + tap;
    if (offset + chunk.earlier >= 0)
      past[tap] = load_fresh(inputs + (size_t)(chunk.token + offset) * input_pitch +
                             layer_piece(head, threadIdx.x));
    else if (chunk.position)
      past[tap] = load_fresh(states.past(chunk.table, head, TAPS + offset, threadIdx.x));
    else
      past[tap] = make_uint2(0, 0);
  }
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) *states.past(table, head, tap, threadIdx.x) = past[tap];
}

// Copies a chunk's records into a stage, and then zeros up to `size` bytes.
DEVICE void copy_padded(u8* to, const void* records, int bytes, const u8* zeros, int size,
                        const Ring& ring) {
  copy_bulk(to, records, bytes, ring.full(), normal_policy());
  if (bytes < size) copy_bulk(to + bytes, zeros, size - bytes, ring.full(), normal_policy());
}

KERNEL(THREADS, 1)
scan(const uint2* inputs, int input_pitch, float* arena, const int* tables, int pages,
     int page_chunks, int table_pages, int first_matrix, int first_tail, int tail_floats,
     const Chunk* chunks, const Prompt* prompts, const int* count, const KeyRecord* key_records,
     const ValueRecord* value_records, const u8* zeros, const float* gain, uint4* out, float eps,
     int capacity, int stage_count, int output_count, WideGates wide, Ends ends) {
  DYNAMIC_SHARED(stages);
  const States states = {arena,       tables,       pages,      page_chunks,
                         table_pages, first_matrix, first_tail, tail_floats};
  u8* outputs = stages + stage_count * STAGE_BYTES;
  Ring ring(outputs + output_count * OUTPUT_BYTES, stage_count);
  Ring handover(ring.barriers + 2 * stage_count, output_count);
  ring.init(1, WARPS), handover.init(WARPS, FINISHERS);
  const int warp = warp_index(), items = load_fresh(count) * VALUE_HEADS;
  pdl_wait();
  pdl_release();

  // Calls `run` with each of this block's chunks, its head, whether its prompt ends there, and its
  // index in the list.
  auto for_my_chunks = [&](auto run) {
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const Prompt prompt = prompts[item / VALUE_HEADS];
      Chunk next = chunks[prompt.first_chunk];
      for (int i = 1; i <= prompt.chunks; i++) {
        const Chunk chunk = next;
        next = chunks[prompt.first_chunk + min(i, prompt.chunks - 1)];
        run(chunk, item % VALUE_HEADS, i == prompt.chunks, prompt.first_chunk + i - 1);
      }
    }
  };

  if (warp < WARPS) {
    Matrix state;
    for_my_chunks([&](const Chunk& chunk, int head, bool last, int) {
      if (!chunk.position)
        state = {};
      else if (!chunk.earlier)
        state.load(states.matrix(chunk.table, head));
      take_chunk(state, chunk.tokens, ring, stages, handover, outputs);
      if (chunk.snapshot >= 0)
        save(state, chunk, head, chunk.snapshot, states, inputs, input_pitch);
      if (last) save(state, chunk, head, chunk.table, states, inputs, input_pitch);
    });
  } else if (warp > WARPS) {
    float gains[8];
    load_floats<8>(gains, gain + threadIdx.x % 16 * 8);
    for_my_chunks([&](const Chunk& chunk, int head, bool, int) {
      finish_chunk(chunk, CHANNEL_DECAY ? wide.z(0, head) : inputs + Z_PIECE + head * 32,
                   CHANNEL_DECAY ? WideGates::PITCH : input_pitch, out + head * 16, gains, eps,
                   handover, outputs);
    });
  } else if (threadIdx.x % 32 == 0) {
    for_my_chunks([&](const Chunk& chunk, int head, bool, int index) {
      const void* records[2] = {key_records + (size_t)(head / GROUP) * capacity + chunk.token,
                                value_records + (size_t)head * capacity + chunk.token};
      const int bytes = chunk.tokens * RECORD_BYTES;
#pragma unroll
      for (int kind = 0; kind < 2; kind++, ring.advance()) {
        u8* to = stages + ring.stage * STAGE_BYTES;
        ring.wait_empty();
        barrier_expect(ring.full(), STAGE_BYTES);
        copy_padded(to, records[kind], bytes, zeros, STAGE_BYTES, ring);
      }
      if (CHANNEL_DECAY) {
        u8* to = stages + ring.stage * STAGE_BYTES;
        ring.wait_empty();
        barrier_expect(ring.full(), END_BYTES + 4 * DIM);
        copy_padded(to, ends.records + (size_t)head * capacity + chunk.token,
                    chunk.tokens * sizeof(EndRecord), zeros, END_BYTES, ring);
        copy_bulk(to + END_BYTES, ends.kept + ((size_t)index * VALUE_HEADS + head) * DIM, 4 * DIM,
                  ring.full(), normal_policy());
        ring.advance();
      }
    });
  }
}
