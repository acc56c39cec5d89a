// The recurrent form of the gated delta rule, for generated tokens, fused with the convolution
// before it and the gated norm after it. A block holds one head's matrix for one request in
// registers, so the state is read once however many tokens there are.
//
// The matrix is not written back at every step. A token's input is 85 times smaller than the
// matrix, so up to DEFERRED inputs are only kept in the tail's slots (state.cuh), and later steps
// replay them with the same arithmetic. Drafts are always kept in this way, and only the accepted
// ones are replayed.
//
//   PREFETCH  a block serves several requests, and fetches the next one's state while it computes
#include "l2_prefetch.cuh"
#include "state.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32, SHARE_BYTES = 16 * DIM * 4;
constexpr int AT_ONCE = 4;   // entries per pass; an entry is a replayed input or a new token
constexpr int DEFERRED = 2;  // with more, the replays would cost as much as the writes
// Requests whose addresses are looked up together. The decays leave SM120 shared memory for only 8.
constexpr int ITEMS = !PREFETCH ? 1 : CHANNEL_DECAY ? 8 : 32;
constexpr int UNITS = PIECES / 2;     // 16-byte units in one input
constexpr int HEADER = TAPS * UNITS;  // the header's offset in a tail, in units
constexpr int WRITTEN = 1 << 16;      // a flag in the header's count: a step has written the matrix

// One head of one request.
struct Item {
  float* shares[WARPS];
  // A tail may cross into another chunk of the arena, so units from `split` on have their own base.
  uint4* tail[2];
  int split, token, tokens, committed;
  int pending;  // inputs to replay
  int count;    // the header's count after this step
  bool writes;  // whether this step writes the matrix back

  DEVICE uint4* unit(int index) const { return tail[index >= split] + index; }
  DEVICE u32* header(int word) const { return (u32*)unit(HEADER + word / 4) + word % 4; }
};

struct Pass {
  int item, first, entries;  // entries with a negative index are replayed inputs
};

struct Staged {
  float4 weights[4][CONV_PIECES], gain[32];
#if CHANNEL_DECAY
  float4 rate_biases[32];
  float mixed[AT_ONCE][4][DIM], kept[AT_ONCE], beta[AT_ONCE];  // `mixed` ends with the decays

  // The output replaces the value, each of whose dimensions only the same four lanes use.
  DEVICE float* output(int entry) { return mixed[entry][2]; }
#else
  float mixed[AT_ONCE][3][DIM], outputs[AT_ONCE][DIM], kept[AT_ONCE], beta[AT_ONCE];

  DEVICE float* output(int entry) { return outputs[entry]; }
#endif
  // Each input is followed by its output gate.
  uint4 inputs[1 + PREFETCH][TAPS + AT_ONCE][UNITS + 16];
  Item items[ITEMS];
  u64 arrived[WARPS];
};

// Stores a piece of one part of `mixed`. All but the value are permuted, so that the next four
// dimensions that lane t needs are adjacent, at every 16th float.
DEVICE void stage_mixed(float* to, const float* v, int part) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; i++)
    to[part == 2 ? 4 * lane + i
                 : lane / 4 * 16 + (lane % 2 * 2 + i / 2) * 4 + lane / 2 % 2 * 2 + i % 2] = v[i];
}

DEVICE void load_staged(float* to, const float* staged) {
#pragma unroll
  for (int i = 0; i < DIM / 4; i += 4)
    *(float4*)(to + i) = *(const float4*)(staged + 4 * i + threadIdx.x % 4 * 4);
}

// The dot products of a vector with this lane's two rows of the matrix.
DEVICE void project(float* out, const Matrix& matrix, const float* vector) {
  float sums[4] = {};
#pragma unroll
  for (int n = 0; n < DIM / 8; n++)
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = fmaf(matrix.cells[n][i], vector[2 * n + i % 2], sums[i]);
#pragma unroll
  for (int r = 0; r < 2; r++) out[r] = lanes_sum<1, 4>(sums[2 * r] + sums[2 * r + 1]);
}

// Applies one entry to the matrix: decay, then the delta rule's update.
DEVICE void advance(Matrix& matrix, Staged& staged, int entry, bool wants_output) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const float kept = CHANNEL_DECAY ? 1.f : staged.kept[entry], beta = staged.beta[entry];
  __align__(16) float vector[DIM / 4];
  float found[2];
  if (CHANNEL_DECAY) {
    load_staged(vector, staged.mixed[entry][PIECES / 32 - 1]);
    matrix.decay(vector);
  }
  load_staged(vector, staged.mixed[entry][1]);
  project(found, matrix, vector);
#pragma unroll
  for (int r = 0; r < 2; r++)
    found[r] = beta * fmaf(-kept, found[r], staged.mixed[entry][2][row + 8 * r]);
#pragma unroll
  for (int n = 0; n < DIM / 8; n++)
#pragma unroll
    for (int i = 0; i < 4; i++)
      matrix.cells[n][i] = fmaf(vector[2 * n + i % 2], found[i / 2], kept * matrix.cells[n][i]);
  if (!wants_output) return;
  load_staged(vector, staged.mixed[entry][0]);
  project(found, matrix, vector);
  if (threadIdx.x % 4 == 0)
    staged.output(entry)[row] = found[0], staged.output(entry)[row + 8] = found[1];
}

// Fills in `item`. Eight threads call this, and each finds one warp's share of the matrix.
DEVICE void look_up(Item& item, const Run& run, int head, const States& states) {
  const int share = threadIdx.x % WARPS;
  float* matrix = states.matrix(run.table, head, share);
  const int first = states.first_tail + head * states.tail_floats;
  const int split = min(CHUNK_FLOATS - first % CHUNK_FLOATS, states.tail_floats) / 4;
  const int anchor = share == 1 ? states.tail_floats / 4 - 1 : share == 2 ? HEADER : 0;
  uint4* unit = (uint4*)states.at(run.table, first + 4 * anchor);
  item.shares[share] = matrix;
  if (share < 2) item.tail[share] = unit - anchor;
  if (share != 2) return;
  // The first write is staggered over heads and requests, so that every step does the same share of
  // the writes.
  const int count = load_fresh((const int*)unit), pending = count % WRITTEN + run.replayed;
  const int max_pending =
      count & WRITTEN ? DEFERRED : (head + run.table + run.table / 4) % (DEFERRED + 1);
  item.split = split, item.token = run.token, item.tokens = run.tokens,
  item.committed = run.committed;
  item.pending = pending, item.writes = pending + run.tokens > max_pending;
  item.count = item.writes ? WRITTEN : (count & WRITTEN) + pending + run.committed;
}

// Without PREFETCH, replayed inputs get passes of their own, because those need not wait for the
// previous kernel.
DEVICE Pass pass_at(const Item* items, int item, int first) {
  return {item, first, min(AT_ONCE, !PREFETCH && first < 0 ? -first : items[item].tokens - first)};
}

// With PREFETCH, an SM120 has shared memory for only one block, which then need not spill.
#if CHANNEL_DECAY && PREFETCH && __CUDA_ARCH__ >= 1200
constexpr int BLOCKS_PER_SM = 1;
#else
constexpr int BLOCKS_PER_SM = 2;
#endif

KERNEL(THREADS, BLOCKS_PER_SM)
recur(const uint2* inputs, const u16* gates, const float4* conv, const float* log_rates,
      const float* rate_biases, int input_pitch, int gate_pitch, float* arena, const int* tables,
      int pages, int page_chunks, int table_pages, int first_matrix, int first_tail,
      int tail_floats, const Run* runs, const int* count, const float4* gain, uint2* out, float eps,
      int slots, int after_prompts, Prefetch prefetch, WideGates wide) {
  __shared__ Staged staged;
  DYNAMIC_SHARED(shared);
  const States states = {arena,       tables,       pages,      page_chunks,
                         table_pages, first_matrix, first_tail, tail_floats};
  const int lane = threadIdx.x % 32, warp = warp_index(), rows = load_fresh(count);
  const int head = blockIdx.x % VALUE_HEADS, stride = gridDim.x / VALUE_HEADS;
  const int entry = warp / 2, unit = threadIdx.x % 64;  // two warps prepare each entry
  const int first_slot = HEADER + slots / 2;
  pdl_release();
  // The prompt kernels may write the same state.
  if (after_prompts || (blockIdx.x == 0 && !rows)) pdl_wait();
  if (blockIdx.x / VALUE_HEADS >= rows) return;

  for (int i = threadIdx.x; i < 4 * CONV_PIECES; i += THREADS)
    copy_async_16(&staged.weights[i % 4][i / 4], conv + layer_piece(head, i / 4) * 4 + i % 4);
  if (warp == 0) copy_async_16(staged.gain + lane, gain + lane);
  if (PREFETCH && lane == 0) barrier_init(staged.arrived + warp, 1);
  const float log_rate = log_rates[head], rate_bias = rate_biases[head];
#if CHANNEL_DECAY
  if (warp == 1) copy_async_16(staged.rate_biases + lane, rate_biases + head * DIM + 4 * lane);
#endif

  float* waiting = (float*)(shared + warp * SHARE_BYTES);
  auto fetch_matrix = [&](const Item& item) {
    fence_async(), __syncwarp();
    if (lane > 0) return;
    barrier_expect(staged.arrived + warp, SHARE_BYTES);
    copy_bulk(waiting, item.shares[warp], SHARE_BYTES, staged.arrived + warp, normal_policy());
  };

  u32 gate_words[2];
  auto fetch_inputs = [&](const Pass& pass, int buffer) {
    const Item& item = staged.items[pass.item];
    const int mine = pass.first + entry, slot = item.pending + mine;
    uint4* to = staged.inputs[buffer][TAPS + entry] + unit;
    if (pass.first == -item.pending && threadIdx.x < HEADER)
      copy_async_16(staged.inputs[buffer][threadIdx.x / UNITS] + threadIdx.x % UNITS,
                    item.unit(threadIdx.x));
    if (pass.first + pass.entries > 0) pdl_wait();
    if (entry >= pass.entries) return;
    if (mine < 0) {
      if (unit < UNITS) copy_async_16(to, item.unit(first_slot + slot * UNITS + unit));
      gate_words[0] = load_fresh(item.header(1 + slot));
      return;
    }
    const size_t token = item.token + mine;
    if (CHANNEL_DECAY) {
      copy_async_16(to, 2 * unit < CONV_PIECES
                            ? inputs + token * input_pitch + layer_piece(head, 2 * unit)
                            : wide.decays(token, head) + 2 * unit - CONV_PIECES);
      if (unit < 16) copy_async_16(to + UNITS, wide.z(token, head) + 2 * unit);
    } else {
      const int piece =
          unit < UNITS ? layer_piece(head, 2 * unit) : Z_PIECE + head * 32 + 2 * (unit - UNITS);
      copy_async_16(to, inputs + token * input_pitch + piece);
    }
    load_gates(gate_words, gates + token * gate_pitch, head);
  };

  int phase = 0, buffer = 0;
  for (int row = blockIdx.x / VALUE_HEADS; row < rows; row += ITEMS * stride) {
    const int items = min(ITEMS, divide_up(rows - row, stride)), listed = threadIdx.x / WARPS;
    if (listed < items)
      look_up(staged.items[listed], load_record(runs + row + listed * stride), head, states);
    __syncthreads();
    Pass pass = pass_at(staged.items, 0, -staged.items[0].pending);
    if (PREFETCH) fetch_matrix(staged.items[0]), fetch_inputs(pass, buffer);

    for (Matrix matrix;;) {
      const Item& item = staged.items[pass.item];
      const bool begins = pass.first == -item.pending,
                 ends = pass.first + pass.entries == item.tokens;
      const bool more = !ends || pass.item + 1 < items;
      Pass next = pass;
      if (more)
        next = ends ? pass_at(staged.items, pass.item + 1, -staged.items[pass.item + 1].pending)
                    : pass_at(staged.items, pass.item, pass.first + pass.entries);
      if (!PREFETCH && begins) matrix.load(item.shares[warp]);
      if (!PREFETCH) fetch_inputs(pass, 0);
      wait_for_copies();
      __syncthreads();
      // The inputs have arrived, so the warps without an entry prefetch the next GEMM's weights.
      if (!PREFETCH && prefetch.bytes && rows == 1 && pass.first == 0 && warp >= 2)
        prefetch.issue(0, VALUE_HEADS * (WARPS - 2), (warp - 2) * VALUE_HEADS + head), __syncwarp();
      const int mine = pass.first + entry;
      const u32 both = mine < 0 ? gate_words[0] : pair_gates(gate_words, head);
      if (PREFETCH && more) fetch_inputs(next, buffer ^ 1);
      if (PREFETCH && begins) {
        barrier_wait(staged.arrived + warp, phase++ % 2);
#pragma unroll
        for (int n = 0; n < DIM / 8; n++)
          *(float4*)matrix.cells[n] = ((const float4*)waiting)[n * 32 + lane];
        if (pass.item + 1 < items) fetch_matrix(staged.items[pass.item + 1]);
      }

      auto window = staged.inputs[buffer];
      if (entry < pass.entries) {
        // The entry's first warp convolves the key. The second convolves the value, and also the
        // query unless the entry is only replayed.
#pragma unroll 1
        for (int part = warp % 2 ? 2 : 1; part >= (mine < 0); part -= 2) {
          uint2 pieces[TAPS + 1];
          float4 weights[4];
          float mixed[4];
#pragma unroll
          for (int i = 0; i < 4; i++) {
            pieces[i] = ((const uint2*)window[entry + i])[part * 32 + lane];
            weights[i] = staged.weights[i][part * 32 + lane];
          }
          convolve(mixed, pieces, weights);
          if (part < 2) l2_normalize(mixed, part);
          stage_mixed(staged.mixed[entry][part], mixed, part);
        }
        if (warp % 2 == 0) {
#if CHANNEL_DECAY
          float kept[4];
          const uint2 decays = ((const uint2*)window[TAPS + entry])[CONV_PIECES + lane];
          log2_kept(kept, decays, log_rate, staged.rate_biases[lane], wide.max_decay);
#pragma unroll
          for (int i = 0; i < 4; i++) kept[i] = fast_exp2(kept[i]);
          stage_mixed(staged.mixed[entry][3], kept, 3);
#else
          staged.kept[entry] = fast_exp2(log2_kept(both, log_rate, rate_bias));
#endif
          staged.beta[entry] = fast_sigmoid(high_bf16(both));
        }
        const int slot = item.writes ? mine - item.committed : item.pending + mine;
        if (mine >= 0 && slot >= 0) {
          if (unit < UNITS)
            *item.unit(first_slot + slot * UNITS + unit) = window[TAPS + entry][unit];
          if (unit == UNITS % 64) *item.header(1 + slot) = both;
        }
      }
      const uint2 z = ((const uint2*)(window[TAPS + entry] + UNITS))[lane];
      __syncthreads();

      const int last_committed = item.committed - 1 - pass.first;
      const bool commits = last_committed >= 0 && last_committed < pass.entries;
      if (commits && threadIdx.x == THREADS - 1) *item.header(0) = item.count;
      if (threadIdx.x < UNITS) {
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
          if (commits && item.writes)
            *item.unit(tap * UNITS + unit) = window[last_committed + 1 + tap][unit];
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
          if (!ends) staged.inputs[buffer ^ PREFETCH][tap][unit] = window[pass.entries + tap][unit];
      }
#pragma unroll 1
      for (int i = 0; i < pass.entries; i++) {
        advance(matrix, staged, i, pass.first + i >= 0);
        if (i == last_committed && item.writes) matrix.store(item.shares[warp]);
      }
      const size_t token = item.token + mine;
      __syncthreads();

      if (warp % 2 && entry < pass.entries && mine >= 0) {
        float4 result = ((const float4*)staged.output(entry))[lane];
        const float4 gains = staged.gain[lane];
        float gate[4];
        unpack_piece(gate, z);
        norm_and_gate<32>(&result.x, gate, &gains.x, eps);
        out[(token * VALUE_HEADS + head) * 32 + lane] = pack_piece(&result.x);
      }
      buffer ^= PREFETCH, pass = next;
      if (!more) break;
    }
  }
}
