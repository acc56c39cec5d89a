// A block per token stores the entry that the token completes, if any; reference.py has the maths.
// A thread averages one channel, taking the tokens in order.
//
//   ROW_*    the entry's format
//   RATIO    tokens an entry
//   OVERLAP  it also pools the block before its own
#include "rows.cuh"

typedef RowFormat<ROW_WIDTH, ROW_CODED, ROW_BLOCK, ROW_SCALE_BYTES> Row;
constexpr int THREADS = ROW_WIDTH, POOLED = (1 + OVERLAP) * RATIO,
              VALUES = (1 + OVERLAP) * ROW_WIDTH;
constexpr int AT_ONCE = POOLED < 16 ? POOLED : 16;  // loads in flight

KERNEL(THREADS, 1)
compress(const float* offsets, const float* gain, Rotations rotations, Tokens tokens, RowRing tail,
         Pool pool, float eps) {
  __shared__ const float* inputs[POOLED];
  __shared__ float entry[ROW_WIDTH];
  pdl_release();
  const int token = blockIdx.x;
  const int end = token < load_fresh(tokens.count) ? load_fresh(tokens.positions + token) + 1 : 0;
  if (!end || end % RATIO) return token ? void() : pdl_wait();
  const int row = load_fresh(tokens.rows + token);
  u8* to = pool.entry(tokens, row, end / RATIO - 1);
  pdl_wait();
  for (int i = threadIdx.x; i < POOLED; i += THREADS)
    inputs[i] = (const float*)tail.recent(tokens, row, max(end - POOLED + i, 0));
  __syncthreads();

  float top = -1e30f, total = 0.f, sum = 0.f;
  for (int first = 0; first < POOLED; first += AT_ONCE) {
    float values[AT_ONCE], logits[AT_ONCE], new_top = top;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int channel = (first + i) / RATIO * ROW_WIDTH + threadIdx.x;
      values[i] = load_fresh(inputs[first + i] + channel);
      logits[i] = load_fresh(inputs[first + i] + VALUES + channel);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int channel = (first + i) / RATIO * ROW_WIDTH + threadIdx.x;
      logits[i] = (logits[i] + offsets[(first + i) % RATIO * VALUES + channel]) * LOG2_E;
      if (end - POOLED + first + i < 0) logits[i] = minus_infinity();
      new_top = fmaxf(new_top, logits[i]);
    }
    const float kept = fast_exp2(top - new_top);
    top = new_top, total *= kept, sum *= kept;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const float weight = fast_exp2(logits[i] - top);
      total += weight, sum = fmaf(weight, values[i], sum);
    }
  }
  const float mean = sum / total, squares = block_sum<THREADS / 32>(mean * mean);
  entry[threadIdx.x] = mean * rsqrtf(fmaf(squares, 1.f / ROW_WIDTH, eps)) * gain[threadIdx.x];
  __syncthreads();
  if (threadIdx.x / 32 * 32 >= Row::CHUNKS) return;
  float v[8];
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] = entry[(threadIdx.x * 8 + i) % ROW_WIDTH];
  rotations.turn(v, threadIdx.x, ROW_WIDTH - rotations.dims, end - RATIO);
  Row::write(to, threadIdx.x, v);
}
