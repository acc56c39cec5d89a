// The gated delta rule for generated tokens, one after another, with the convolution before it and
// the gated norm after. A block holds one head's matrix of one row in registers, so the state is
// read once and written once however many tokens there are.
//
// Drafts change only that copy. Their inputs are kept, and the next step replays the accepted ones
// with the same arithmetic, while the product before it is still running.
#include "state.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32, AT_ONCE = WARPS;  // tokens between two barriers

struct Staged {
  float4 weights[PIECES][5];  // padded, to spread them over the banks
  float mixed[AT_ONCE][3][DIM], outputs[AT_ONCE][DIM], kept[AT_ONCE], beta[AT_ONCE];
  uint2 inputs[TAPS + AT_ONCE][INPUT_PIECES];
};

// Queries and keys are staged so that lane t finds its cells' next four at every 16th float.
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

// The products of a vector with this lane's two rows.
DEVICE void project(float* out, const Matrix& matrix, const float* vector) {
  float sums[4] = {};
#pragma unroll
  for (int n = 0; n < DIM / 8; n++)
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = fmaf(matrix.cells[n][i], vector[2 * n + i % 2], sums[i]);
#pragma unroll
  for (int r = 0; r < 2; r++) out[r] = lanes_sum<1, 4>(sums[2 * r] + sums[2 * r + 1]);
}

DEVICE void advance(Matrix& matrix, Staged& staged, int entry, bool wants_output) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const float kept = staged.kept[entry], beta = staged.beta[entry];
  __align__(16) float vector[DIM / 4];
  float found[2];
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
    staged.outputs[entry][row] = found[0], staged.outputs[entry][row + 8] = found[1];
}

KERNEL(THREADS, 2)
recur(const uint2* inputs, const u16* gates, const float4* conv, const float* log_rates,
      const float* rate_biases, int input_pitch, int gate_pitch, float* arena, const int* tables,
      int pages, int page_chunks, int table_pages, int first_matrix, int first_tail,
      int tail_floats, const Run* runs, const int* count, const float4* gain, uint2* out, float eps,
      int after_prompts) {
  __shared__ Staged staged;
  const States states = {arena,       tables,       pages,      page_chunks,
                         table_pages, first_matrix, first_tail, tail_floats};
  const int lane = threadIdx.x % 32, warp = warp_index(), items = load_fresh(count) * VALUE_HEADS;
  pdl_release();
  if (after_prompts || (blockIdx.x == 0 && !items)) pdl_wait();  // those may write the same state

  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const Run run = runs[item / VALUE_HEADS];
    const int head = item % VALUE_HEADS;
    float* share = states.matrix(run.table, head);
    uint2* past[TAPS];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++)
      past[tap] = states.past(run.table, head, tap, threadIdx.x % PIECES);
    Matrix matrix;
    matrix.load(share);
    if (threadIdx.x < PIECES) {
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) staged.inputs[tap][threadIdx.x] = load_fresh(past[tap]);
    } else if (threadIdx.x < 2 * PIECES) {
      const int piece = threadIdx.x - PIECES;
#pragma unroll
      for (int i = 0; i < 4; i++) staged.weights[piece][i] = conv[layer_piece(head, piece) * 4 + i];
    }
    const float log_rate = log_rates[head], rate_bias = rate_biases[head];
#if AHEAD
    if (item + gridDim.x < items && lane == 0) {
      const int next = item + gridDim.x;
      prefetch_l2(states.matrix(runs[next / VALUE_HEADS].table, next % VALUE_HEADS), 16 * DIM * 4);
    }
#endif

    // Entries below zero are replayed. A warp fetches, and later finishes, one entry.
    for (int first = -run.replayed, entries; first < run.tokens; first += entries) {
      entries = min(AT_ONCE, first < 0 ? -first : run.tokens - first);
      const int mine = first + warp;
      const size_t token = run.token + mine;
      uint2 given[3], z;
      u32 both;
      if (first >= 0) pdl_wait();
      if (warp < entries) {
        if (first < 0) {
          const int draft = mine + run.replayed;
#pragma unroll
          for (int part = 0; part < 3; part++)
            given[part] = load_fresh(states.draft(run.table, head, draft, part * 32 + lane));
          both = load_fresh(states.draft(run.table, head, draft, PIECES)).x;
        } else {
          const uint2* row = inputs + token * input_pitch;
#pragma unroll
          for (int part = 0; part < 3; part++)
            given[part] = load_fresh(row + layer_piece(head, part * 32 + lane));
          both = load_gates(gates + token * gate_pitch, head);
          z = load_fresh(row + Z_PIECE + head * 32 + lane);
        }
#pragma unroll
        for (int part = 0; part < 3; part++)
          staged.inputs[TAPS + warp][part * 32 + lane] = given[part];
        if (lane == 0) staged.inputs[TAPS + warp][PIECES] = make_uint2(both, 0);
      }
      __syncthreads();

      for (int task = warp; task < 4 * entries; task += WARPS) {
        const int entry = task % entries, part = task / entries;
        if (part == 3) {
          const u32 pair = staged.inputs[TAPS + entry][PIECES].x;
          staged.kept[entry] = fast_exp2(log2_kept(pair, log_rate, rate_bias));
          staged.beta[entry] = fast_sigmoid(high_bf16(pair));
          continue;
        }
        uint2 window[TAPS + 1];
        float mixed[4];
#pragma unroll
        for (int tap = 0; tap <= TAPS; tap++)
          window[tap] = staged.inputs[entry + tap][part * 32 + lane];
        convolve(mixed, window, staged.weights[part * 32 + lane], part);
        stage_mixed(staged.mixed[entry][part], mixed, part);
      }
      if (warp < entries && mine >= run.settled)
        for (int piece = lane; piece < INPUT_PIECES; piece += 32)
          *states.draft(run.table, head, mine - run.settled, piece) =
              staged.inputs[TAPS + warp][piece];
      __syncthreads();

      const int last_settled = run.settled - 1 - first;
      if (threadIdx.x < PIECES) {
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
          if (last_settled >= 0 && last_settled < entries)
            *past[tap] = staged.inputs[last_settled + 1 + tap][threadIdx.x];
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
          staged.inputs[tap][threadIdx.x] = staged.inputs[entries + tap][threadIdx.x];
      }
#pragma unroll 1
      for (int entry = 0; entry < entries; entry++) {
        advance(matrix, staged, entry, first >= 0);
        if (entry == last_settled) matrix.store(share);
      }
      const float4 gains = gain[lane];
      __syncthreads();

      if (first < 0 || warp >= entries) continue;
      float4 result = ((const float4*)staged.outputs[warp])[lane];
      float gate[4];
      unpack_piece(gate, z);
      norm_and_gate<32>(&result.x, gate, &gains.x, eps);
      out[(token * VALUE_HEADS + head) * 32 + lane] = pack_piece(&result.x);
    }
  }
}
