// The gated delta rule for generated tokens, one after another, with the convolution before it and
// the gated norm after. A block holds one head's matrix of one row in registers, so the state is
// read once and written once however many tokens there are.
//
// Drafts change only that copy. Their inputs are kept, and the next step replays the accepted ones
// with the same arithmetic, while the product before it is still running.
//
//   AHEAD  a block has several rows, and brings the next one's matrix to shared memory meanwhile
#include "state.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32, AT_ONCE = 4;  // tokens between two barriers
constexpr int SHARE_BYTES = 16 * DIM * 4;                    // of a warp

struct Staged {
  float4 weights[4][PIECES], gain[32];
  float mixed[AT_ONCE][3][DIM], outputs[AT_ONCE][DIM], kept[AT_ONCE], beta[AT_ONCE];
  uint2 inputs[TAPS + AT_ONCE][INPUT_PIECES];
  u64 arrived[WARPS];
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
  const int lane = threadIdx.x % 32, warp = warp_index(), rows = load_fresh(count);
  const int head = blockIdx.x % VALUE_HEADS, stride = gridDim.x / VALUE_HEADS;
  int index = blockIdx.x / VALUE_HEADS;
  pdl_release();
  if (after_prompts || (blockIdx.x == 0 && !rows)) pdl_wait();  // those may write the same state
  if (index >= rows) return;

  DYNAMIC_SHARED(shared);
  float* waiting = (float*)(shared + warp * SHARE_BYTES);
  float* upcoming = states.matrix(runs[index].table, head);
  auto fetch = [&] {
    __syncwarp(), fence_async();
    if (lane > 0) return;
    barrier_expect(staged.arrived + warp, SHARE_BYTES);
    copy_bulk(waiting, upcoming, SHARE_BYTES, staged.arrived + warp, normal_policy());
  };
  if (AHEAD && lane == 0) barrier_init(staged.arrived + warp, 1);
  if (AHEAD) fetch();
  const float log_rate = log_rates[head], rate_bias = rate_biases[head];
  // The warps that take no entry see to the convolution's past.
  const int own_piece = threadIdx.x - AT_ONCE * 32;
  const bool keeps_past = own_piece >= 0 && own_piece < PIECES;

  for (int lap = 0; index < rows; index += stride, lap++) {
    const Run run = runs[index];
    float* share = upcoming;
    Matrix matrix;
    if (!AHEAD) matrix.load(share);
    if (index + stride < rows) upcoming = states.matrix(runs[index + stride].table, head);
    uint2* past[TAPS];
    if (keeps_past) {
      uint2 old[TAPS];
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) past[tap] = states.past(run.table, head, tap, own_piece);
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) old[tap] = load_fresh(past[tap]);
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) staged.inputs[tap][own_piece] = old[tap];
    } else if (lap == 0 && threadIdx.x < PIECES) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        staged.weights[i][threadIdx.x] = conv[layer_piece(head, threadIdx.x) * 4 + i];
    } else if (lap == 0 && warp == WARPS - 1) {
      staged.gain[lane] = gain[lane];
    }
    if (AHEAD) {
      barrier_wait(staged.arrived + warp, lap % 2);
#pragma unroll
      for (int n = 0; n < DIM / 8; n++)
        *(float4*)matrix.cells[n] = ((const float4*)waiting)[n * 32 + lane];
      if (index + stride < rows) fetch();
    }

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
        float4 weights[4];
        float mixed[4];
#pragma unroll
        for (int i = 0; i < 4; i++) weights[i] = staged.weights[i][part * 32 + lane];
#pragma unroll
        for (int tap = 0; tap <= TAPS; tap++)
          window[tap] = staged.inputs[entry + tap][part * 32 + lane];
        convolve(mixed, window, weights, part);
        stage_mixed(staged.mixed[entry][part], mixed, part);
      }
      if (warp < entries && mine >= run.settled)
        for (int piece = lane; piece < INPUT_PIECES; piece += 32)
          *states.draft(run.table, head, mine - run.settled, piece) =
              staged.inputs[TAPS + warp][piece];
      __syncthreads();

      const int last_settled = run.settled - 1 - first;
      if (keeps_past) {
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
          if (last_settled >= 0 && last_settled < entries)
            *past[tap] = staged.inputs[last_settled + 1 + tap][own_piece];
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
          staged.inputs[tap][own_piece] = staged.inputs[entries + tap][own_piece];
      }
#pragma unroll 1
      for (int entry = 0; entry < entries; entry++) {
        advance(matrix, staged, entry, first >= 0);
        if (entry == last_settled) matrix.store(share);
      }
      __syncthreads();

      if (first < 0 || warp >= entries) continue;
      const float4 gains = staged.gain[lane];
      float4 result = ((const float4*)staged.outputs[warp])[lane];
      float gate[4];
      unpack_piece(gate, z);
      norm_and_gate<32>(&result.x, gate, &gains.x, eps);
      out[(token * VALUE_HEADS + head) * 32 + lane] = pack_piece(&result.x);
    }
  }
}
