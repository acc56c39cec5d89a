// The compressor; reference.py has the maths.
//
//   RATIO       tokens per entry
//   OVERLAP     whether an entry also pools the RATIO tokens before its own
//   LAYER_NORM  whether each token's values get a layer norm, instead of the entry an RMS norm
#pragma once
#include "cache_rows.cuh"

constexpr int POOLED = (1 + OVERLAP) * RATIO;
constexpr int AT_ONCE = POOLED < 16 ? POOLED : 16;  // loads in flight

struct Compressor {
  const float *offsets, *gain, *bias;
  RowRing tail;
  Pool pool;
  float eps;
};

// Finds the mean of each token's values, and the factor that normalizes them. A warp takes a token.
template <int WIDTH>
DEVICE void measure(float* means, float* factors, const float* const* inputs, float eps) {
  for (int i = warp_index(); i < POOLED; i += WIDTH / 32) {
    float v[WIDTH / 32], sum = 0.f, squares = 0.f;
#pragma unroll
    for (int j = 0; j < WIDTH / 32; j++)
      sum += v[j] = load_fresh(inputs[i] + 32 * j + threadIdx.x % 32);
    const float mean = lanes_sum(sum) / WIDTH;
#pragma unroll
    for (int j = 0; j < WIDTH / 32; j++) squares = fmaf(v[j] - mean, v[j] - mean, squares);
    means[i] = mean, factors[i] = rsqrtf(fmaf(lanes_sum(squares), 1.f / WIDTH, eps));
  }
  __syncthreads();
}

// Where the blocks that share an entry's channels meet. `arrivals` is 0 between launches.
struct Meeting {
  float* means;
  int* arrivals;
};

// Stores an entry of the format `Row` for a token that is the last of RATIO, at position `end` - 1.
// The block's first Row::WIDTH threads call this, and the others must end. Each averages one
// channel, taking the tokens in order. With several SHARES, a block averages only its own `share`
// of the channels, and the last one to finish stores the entry.
template <typename Row, int SHARES = 1>
DEVICE void compress_entry(const Compressor& compressor, int row, int end,
                           const Rotations& rotations, const Tokens& tokens, int share = 0,
                           Meeting meeting = {}) {
  constexpr int WIDTH = Row::WIDTH, VALUES = (1 + OVERLAP) * WIDTH;
  const auto& [offsets, gain, bias, tail, pool, eps] = compressor;
  __shared__ const float* inputs[POOLED];
  __shared__ float entry[WIDTH];
  // How many of the last inputs come from this step; earlier ones are summed before pdl_wait().
  __shared__ int of_this_step;
  if (threadIdx.x == 0) of_this_step = 1;
  __syncthreads();
  if (threadIdx.x < POOLED) {
    const int position = max(end - POOLED + (int)threadIdx.x, 0);
    const u8* kept = tail.slot(row, position);
    const int fresh = tokens.find(row, position);
    inputs[threadIdx.x] =
        (const float*)(fresh < 0 ? kept : tail.fresh + (size_t)fresh * tail.fresh_pitch);
    if (fresh >= 0) {
      atomicMax(&of_this_step, POOLED - (int)threadIdx.x);
    } else if (SHARES == 1) {
      prefetch_l2(kept, 8 * VALUES);
      prefetch_l2(offsets + threadIdx.x % RATIO * VALUES, 4 * VALUES);
    }
  }
  u8* to = pool.entry(tokens, row, end / RATIO - 1);
  const Rotation rotation = rotations.of(threadIdx.x, WIDTH - rotations.dims, end - RATIO);
  const float own_gain = load_fresh(gain + threadIdx.x);
  const float own_bias = LAYER_NORM ? load_fresh(bias + threadIdx.x) : 0.f;
  __syncthreads();
  if (SHARES > 1 && threadIdx.x < 3 * POOLED) {
    const int i = threadIdx.x / 3, part = threadIdx.x % 3;
    const float* from = part < 2 ? inputs[i] + part * VALUES : offsets + i * VALUES;
#pragma unroll
    for (int at = 0; at < WIDTH / SHARES; at += 32)
      prefetch_line(from + share * (WIDTH / SHARES) + at);
  }
#if LAYER_NORM
  __shared__ float means[POOLED], factors[POOLED];
  pdl_wait();
  measure<WIDTH>(means, factors, inputs, eps);
#endif

  float top = -1e30f, total = 0.f, sum = 0.f;
  const bool averages = SHARES == 1 || threadIdx.x / (WIDTH / SHARES) == share;
  for (int first = 0; first < POOLED && averages; first += AT_ONCE) {
    float values[AT_ONCE], logits[AT_ONCE], added[AT_ONCE], new_top = top;
    auto channel = [&](int i) { return (first + i) / RATIO * WIDTH + threadIdx.x; };
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      added[i] = load_fresh(offsets + (first + i) % RATIO * VALUES + channel(i));
    if (first + AT_ONCE > POOLED - of_this_step) pdl_wait();
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      values[i] = load_fresh(inputs[first + i] + channel(i));
      logits[i] = load_fresh(inputs[first + i] + VALUES + channel(i));
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
#if LAYER_NORM
      values[i] = (values[i] - means[first + i]) * factors[first + i];
#endif
      logits[i] = (logits[i] + added[i]) * LOG2_E;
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
  float mean = sum / total;
  if constexpr (SHARES > 1) {
    if (averages) meeting.means[threadIdx.x] = mean;
    __syncthreads();
    if (!arrive_last<WIDTH>(meeting.arrivals, 1, SHARES)) return;
    mean = load_fresh(meeting.means + threadIdx.x);
  }
  if (LAYER_NORM) {  // the weights sum to one, so the gain and the bias can follow the average
    entry[threadIdx.x] = fmaf(mean, own_gain, own_bias);
  } else {
    const float squares = block_sum<WIDTH / 32>(mean * mean);
    entry[threadIdx.x] = mean * rsqrtf(fmaf(squares, 1.f / WIDTH, eps)) * own_gain;
  }
  __syncthreads();
  if (threadIdx.x / 32 * 32 >= Row::CHUNKS) return;
  float v[8];
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] = entry[(threadIdx.x * 8 + i) % WIDTH];
  rotation.apply(v);
  Row::write(to, threadIdx.x, v);
}
