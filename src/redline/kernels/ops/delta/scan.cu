// The second half of the chunked gated delta rule: carries one head's state through a prompt, one
// chunk after another. prepare.cu has the formulas.
//
// All matrices are transposed. The state and each intermediate result are then the tensor cores' A
// operand, and never leave their registers. Eight warps take 16 value dimensions each. One warp
// streams in the records, and the others write the outputs.
//
// A chunk takes two stages of the ring: its key head's slabs, and its value head's with the decays.
// With CHANNEL_DECAY it takes a third, for its end slabs, and the decays come with that.
//
//   WGMMA  whether to use Hopper's warp-group instruction
#include "records.cuh"
#if WGMMA
#include "wgmma.cuh"
#endif

constexpr int WARPS = 8, FINISHERS = WGMMA ? 7 : 3, THREADS = (WARPS + 1 + FINISHERS) * 32;
constexpr int TILES = CHUNK_TOKENS / 16, OUTPUT_BYTES = CHUNK_TOKENS * DIM * 2;

struct __align__(1024) Stage {
  u8 slabs[HEAD_SLABS * SLAB_BYTES];
  Decays decays;
};

// Starts sums += a b, where `a` is 16 x K in tiles, and `b` is in slabs of ROWS rows. A row of
// those is one of the N columns of `b`, or with TRANSPOSED one of its K rows. In a TRIANGULAR `b`,
// column n ends at row n.
template <int N, int K, int ROWS, bool TRANSPOSED, bool TRIANGULAR = false>
DEVICE void start_product(float* sums, const u32 (*a)[4], const u8* b) {
#if WGMMA
#pragma unroll
  for (int k = 0; k < K / 16; k++)
    wgmma<N, TRANSPOSED>(
        sums, a[k],
        wgmma_descriptor<ROWS>(b) + (TRANSPOSED ? k * 128 : k / 4 * ROWS * 8 + k % 4 * 2));
  wgmma_commit();
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < K / 16; k++)
#pragma unroll
    for (int n = TRIANGULAR ? k : 0; n < N / 16; n++) {
      u32 tile[4];
      if (TRANSPOSED)
        load_matrices_transposed(tile, b + swizzled<ROWS>(16 * k + lane % 16, 2 * n + lane / 16));
      else
        load_matrices(tile,
                      b + swizzled<ROWS>(16 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
      mma_tile(sums + 8 * n, a[k], tile);
    }
#endif
}

// Returns once all but the last PENDING products have ended. `sums` belongs to one that has.
template <int PENDING, int COUNT>
DEVICE void finish(float* sums) {
  if constexpr (WGMMA) wgmma_wait<PENDING>(), pin_all<COUNT>(sums);
}

// The two warp groups take turns to start their products, so that one's arithmetic between products
// hides behind the other's products.
DEVICE void begin_turn(int warp) {
  if constexpr (WGMMA) wait_for_turn(warp / 4);
}
DEVICE void end_turn(int warp) {
  if constexpr (WGMMA) give_turn(1 - warp / 4);
}

template <typename T, int COUNT>
DEVICE void pin_array(T (&registers)[COUNT]) {
  pin_all<COUNT>(registers);
}
template <typename T, int COUNT>
DEVICE void pin_array(T (&tiles)[COUNT][4]) {
  pin_all<4 * COUNT>(tiles[0]);
}

// Call this before products, with the arrays that they use and that other instructions wrote.
template <typename... Arrays>
DEVICE void fence_registers(Arrays&... arrays) {
  if constexpr (WGMMA) (pin_array(arrays), ...), wgmma_begin();
}

// The factor for one of this lane's sums in a row of tiles, from a factor for each column.
DEVICE float of_column(const float* factors, int i) {
  return factors[i / 8 * 16 + tile_column(i % 8)];
}

// Decays the state over a whole chunk.
DEVICE void decay_state(float* state, const Decays& decays) {
#pragma unroll
  for (int i = 0; i < DIM / 2; i++)
#if CHANNEL_DECAY
    state[i] *= of_column(decays.channels, i);
#else
    state[i] *= decays.until[CHUNK_TOKENS - 1];
#endif
  pin_all<DIM / 2>(state);
}

// With wgmma, every wait comes before the first product, since a branch between products makes the
// assembler spill. Without it, each wait comes as late as it can, since there may be just two
// stages.
DEVICE void take_chunk(Matrix& matrix, Ring& ring, const Stage* stages, Ring& handover,
                       u8* all_outputs, int warp) {
  constexpr int SUMS = CHUNK_TOKENS / 2;  // a lane's share of a result with a column for each token
  const int lane = threadIdx.x % 32;
  // A lane's address for a tile that is transposed on its way from or to slabs of tokens.
  const int own_row = swizzled<CHUNK_TOKENS>(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
  float* state = matrix.cells[0];
  const Ring key_ring = ring;
  ring.advance();
  const Stage &keys = stages[key_ring.stage], &values = stages[ring.stage];

  float predicted[SUMS] = {}, outputs[SUMS] = {};
  u32 old_state[DIM / 16][4];
#pragma unroll
  for (int k = 0; k < DIM / 16; k++) to_operand(old_state[k], state + 8 * k);
  key_ring.wait_full();
  if (WGMMA) ring.wait_full(), handover.wait_empty();
#if !CHANNEL_DECAY
  if (WGMMA) decay_state(state, values.decays);
#endif
  begin_turn(warp);
  fence_registers(predicted, outputs, old_state);
  start_product<CHUNK_TOKENS, DIM, KEY_ROWS, false>(predicted, old_state, keys.slabs);
  start_product<CHUNK_TOKENS, DIM, KEY_ROWS, false>(outputs, old_state, keys.slabs + SLAB_BYTES);
  end_turn(warp);
  if (!WGMMA) ring.wait_full();
  finish<0, SUMS>(predicted);
  if (WGMMA) pin_all<SUMS>(outputs);
  if (CHANNEL_DECAY) release_stage(key_ring.empty());

  u32 residuals[TILES][4];
#pragma unroll
  for (int n = 0; n < TILES; n++) {
    u32 v[4];
    float residual[8];
    load_matrices_transposed(v, values.slabs + own_row + n * 16 * ROW_BYTES);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float value = i % 2 ? high_bf16(v[i / 2]) : low_bf16(v[i / 2]);
#if CHANNEL_DECAY
      residual[i] = value - predicted[8 * n + i];
#else
      const float until = of_column(values.decays.until, 8 * n + i);
      residual[i] = fmaf(-until, predicted[8 * n + i], value), outputs[8 * n + i] *= until;
#endif
    }
    to_operand(residuals[n], residual);
  }
  float added[SUMS] = {};
  begin_turn(warp);
  fence_registers(added, residuals);
  start_product<CHUNK_TOKENS, CHUNK_TOKENS, CHUNK_TOKENS, false, true>(
      added, residuals, values.slabs + T_SLAB * SLAB_BYTES);
  end_turn(warp);
  finish<0, SUMS>(added);

  u32 updates[TILES][4];
#pragma unroll
  for (int n = 0; n < TILES; n++) to_operand(updates[n], added + 8 * n);
#if !CHANNEL_DECAY
  u32 decayed[TILES][4];
#pragma unroll
  for (int i = 0; i < SUMS; i++) added[i] *= of_column(values.decays.after, i);
#pragma unroll
  for (int n = 0; n < TILES; n++) to_operand(decayed[n], added + 8 * n);
  if (!WGMMA) decay_state(state, values.decays);
  begin_turn(warp);
  fence_registers(outputs, updates, matrix.cells, decayed);
#else
  begin_turn(warp);
  fence_registers(outputs, updates);
#endif
  start_product<CHUNK_TOKENS, CHUNK_TOKENS, CHUNK_TOKENS, false, true>(
      outputs, updates, values.slabs + P_SLAB * SLAB_BYTES);
#if !CHANNEL_DECAY
  start_product<DIM, CHUNK_TOKENS, KEY_ROWS, true>(state, decayed, keys.slabs);
#endif
  end_turn(warp);
  finish<!CHANNEL_DECAY, SUMS>(outputs);
  if (!WGMMA) handover.wait_empty();
#pragma unroll
  for (int n = 0; n < TILES; n++) {
    u32 words[4];
    to_operand(words, outputs + 8 * n);
    store_matrices_transposed(
        all_outputs + handover.stage * OUTPUT_BYTES + own_row + n * 16 * ROW_BYTES, words);
  }
  warp_arrive(handover.full()), handover.advance();

#if CHANNEL_DECAY
  release_stage(ring.empty()), ring.advance();
  const Stage& ends = stages[ring.stage];
  ring.wait_full();
  decay_state(state, ends.decays);
  fence_registers(matrix.cells);
  start_product<DIM, CHUNK_TOKENS, CHUNK_TOKENS, true>(state, updates, ends.slabs);
#endif
  finish<0, DIM / 2>(state);
  release_stage(ring.empty()), ring.advance();
  if (!CHANNEL_DECAY) warp_arrive(key_ring.empty());
}

// Norms, gates and writes a chunk's outputs. Half a warp takes each token. Beside wgmma that maths
// would take longer than the products, so gate_outputs.cu then does it afterwards, on all SMs.
DEVICE void finish_chunk(const Chunk& chunk, const uint2* z, int input_pitch, uint4* out,
                         const float* gain, float eps, Ring& handover, const u8* all_outputs) {
  constexpr int AT_ONCE = FINISHERS * 2, ROUNDS = (CHUNK_TOKENS + AT_ONCE - 1) / AT_ONCE;
  const int first = threadIdx.x / 16 - (WARPS + 1) * 2, part = threadIdx.x % 16;
  uint4 gates[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const size_t token = chunk.token + min(first + round * AT_ONCE, chunk.tokens - 1);
    if (!WGMMA) gates[round] = load_fresh((const uint4*)(z + token * input_pitch) + part);
  }
  handover.wait_full();
  const u8* outputs = all_outputs + handover.stage * OUTPUT_BYTES;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const int token = first + round * AT_ONCE;
    const int at = swizzled<CHUNK_TOKENS>(min(token, CHUNK_TOKENS - 1), part);
    uint4 result = *(const uint4*)(outputs + at);
    if constexpr (!WGMMA) {
      float v[8], gate[8];
      unpack_bf16x8(v, result), unpack_bf16x8(gate, gates[round]);
      norm_and_gate<16>(v, gate, gain, eps);
      result = pack_bf16x8(v);
    }
    if (token < chunk.tokens) out[(size_t)(chunk.token + token) * VALUE_HEADS * 16 + part] = result;
  }
  warp_arrive(handover.empty()), handover.advance();
}

// Writes the state after a chunk. After a very short prompt, some of the convolution's old inputs
// remain, so each thread reads its piece of them before it writes.
DEVICE void save(const Matrix& state, const Chunk& chunk, int head, bool is_snapshot,
                 const States& states, const uint2* inputs, int input_pitch) {
  const int table = is_snapshot ? chunk.snapshot : chunk.table;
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

// Fills the ring's next stage with COUNT slabs of a chunk, padded with zeros, and maybe its decays.
template <int COUNT>
DEVICE void load_stage(Stage* stages, Ring& ring, const Records& records, int first_slab,
                       const Chunk& chunk, const Decays* decays, const u8* zeros) {
  Stage& to = stages[ring.stage];
  const int bytes = chunk.tokens * ROW_BYTES;
  ring.wait_empty();
  if (elect_one()) {
    const u64 policy = normal_policy();
    barrier_expect(ring.full(), COUNT * SLAB_BYTES + (decays ? sizeof(Decays) : 0));
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      u8* slab = to.slabs + i * SLAB_BYTES;
      copy_bulk(slab, records.row(first_slab + i, chunk.token), bytes, ring.full(), policy);
      if (bytes < SLAB_BYTES)
        copy_bulk(slab + bytes, zeros, SLAB_BYTES - bytes, ring.full(), policy);
    }
    if (decays) copy_bulk(&to.decays, decays, sizeof(Decays), ring.full(), policy);
  }
  __syncwarp();
  ring.advance();
}

KERNEL(THREADS, 1)
scan(const uint2* inputs, int input_pitch, States states, const Chunk* chunks,
     const Prompt* prompts, const int* count, Records records, const u8* zeros, const float* gain,
     uint4* out, float eps, int stage_count, int output_count, WideGates wide) {
  DYNAMIC_SHARED(shared);
  Stage* stages = (Stage*)shared;
  u8* outputs = (u8*)(stages + stage_count);
  Ring ring(outputs + output_count * OUTPUT_BYTES, stage_count);
  Ring handover(ring.barriers + 2 * stage_count, output_count);
  ring.prepare(1, WARPS), handover.init(WARPS, FINISHERS);
  const int warp = warp_index(), items = load_fresh(count) * VALUE_HEADS;
  pdl_wait();
  pdl_release();

  // Calls `run` with the head of each of this block's items, and the range of its chunks.
  auto for_my_items = [&](auto run) {
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const Prompt prompt = prompts[item / VALUE_HEADS];
      run(item % VALUE_HEADS, prompt.first_chunk, prompt.first_chunk + prompt.chunks);
    }
  };
  // The same with each chunk in turn, and its index in the list.
  auto for_my_chunks = [&](auto run) {
    for_my_items([&](int head, int first, int end) {
      Chunk next = chunks[first];
      for (int index = first; index < end; index++) {
        const Chunk chunk = next;
        next = chunks[min(index + 1, end - 1)];
        run(chunk, head, index);
      }
    });
  };

  if (warp < WARPS) {
    if constexpr (WGMMA || IS_SM12) grow_registers<WGMMA ? 200 : 208>();
    if (warp >= 4) end_turn(warp);
    for_my_items([&](int head, int first, int end) {
      Matrix state = {};
      if (chunks[first].position) state.load(states.matrix(chunks[first].table, head));
      for (int index = first; index < end; index++) {
        const int snapshot = chunks[index].snapshot;
        take_chunk(state, ring, stages, handover, outputs, warp);
        // Save 0 is the snapshot, and save 1 is the request's own state after its last chunk.
#pragma unroll 1
        for (int i = snapshot < 0; i < 1 + (index == end - 1); i++)
          save(state, load_record(chunks + index), head, i == 0, states, inputs, input_pitch);
      }
    });
    if (warp < 4) begin_turn(warp);
    return;
  }
  if constexpr (WGMMA || IS_SM12) shrink_registers<WGMMA ? 56 : 88>();
  if (warp > WARPS) {
    float gains[8];
    load_floats<8>(gains, gain + threadIdx.x % 16 * 8);
    for_my_chunks([&](const Chunk& chunk, int head, int) {
      finish_chunk(chunk, CHANNEL_DECAY ? wide.z(0, head) : inputs + Z_PIECE + head * 32,
                   CHANNEL_DECAY ? WideGates::PITCH : input_pitch, out + head * 16, gains, eps,
                   handover, outputs);
    });
  } else {
    for_my_chunks([&](const Chunk& chunk, int head, int index) {
      const Decays* decays = records.decays + (size_t)index * VALUE_HEADS + head;
      load_stage<HEAD_SLABS>(stages, ring, records, Records::keys(head / GROUP), chunk, nullptr,
                             zeros);
      load_stage<HEAD_SLABS>(stages, ring, records, Records::values(head), chunk,
                             CHANNEL_DECAY ? nullptr : decays, zeros);
      if (CHANNEL_DECAY)
        load_stage<END_SLABS>(stages, ring, records, Records::ends(head), chunk, decays, zeros);
    });
  }
}
