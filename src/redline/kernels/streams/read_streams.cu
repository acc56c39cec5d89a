// A block per token weighs the four streams into a branch's input, and norms it. Its last warp
// meanwhile makes the shares with which that branch will be written back.
//
//   HIDDEN, LOGITS
#include "common.cuh"

constexpr int STREAMS = 4, WORKERS = (HIDDEN + 255) / 256 * 32, THREADS = WORKERS + 32;
constexpr int SEGMENTS = HIDDEN / 128, SHARES = STREAMS + STREAMS * STREAMS;

// Sinkhorn's normalization. Lanes 8 to 23 have the matrix's logits, by rows.
DEVICE float balance(float logit, int rounds, float eps) {
  float v = __shfl_sync(ALL_LANES, logit, 2 * STREAMS + threadIdx.x % 16);
  v = fast_exp2((v - lanes_max<1, 4>(v)) * LOG2_E);
  v = fmaf(v, fast_reciprocal(lanes_sum<1, 4>(v)), eps);
  for (int round = 0; round < rounds; round++) {
    if (round) v *= fast_reciprocal(lanes_sum<1, 4>(v) + eps);
    v *= fast_reciprocal(lanes_sum<4, 16>(v) + eps);
  }
  return v;
}

KERNEL(THREADS, 1)
read_streams(const float* streams, const float* sums, const float* offsets, const float* scales,
             const float* gain, const int* count, uint4* x, float* shares, int rounds, float eps,
             float norm_eps) {
  __shared__ float squares_of[WORKERS / 32];
  pdl_release();
  const size_t token = blockIdx.x;
  if (token >= load_fresh(count)) return token ? void() : pdl_wait();
  const int lane = threadIdx.x % 32, column = min((int)threadIdx.x * 8, HIDDEN - 8);
  const int own = min(lane, LOGITS - 1);
  const float offset = offsets[own], scale = scales[min(own / STREAMS, 2)];
  float gains[8], v[STREAMS][8], parts[SEGMENTS], sum = 0.f;
  load_floats<8>(gains, gain + column);
  pdl_wait();
#pragma unroll
  for (int i = 0; i < SEGMENTS; i++)
    parts[i] = load_fresh(sums + (token * SEGMENTS + i) * 32 + min(lane, LOGITS));
#pragma unroll
  for (int j = 0; j < STREAMS; j++)
    load_floats<8>(v[j], streams + (token * STREAMS + j) * HIDDEN + column);
#pragma unroll
  for (int i = 0; i < SEGMENTS; i++) sum += parts[i];
  const float mean_square = __shfl_sync(ALL_LANES, sum, LOGITS) / (STREAMS * HIDDEN);
  const float logit = fmaf(sum * rsqrtf(mean_square + norm_eps), scale, offset);

  if (threadIdx.x >= WORKERS) {
    if (LOGITS == STREAMS) return;
    const float mixed = balance(logit, rounds, eps);
    if (lane / STREAMS == 1) shares[token * SHARES + lane - STREAMS] = 2.f * fast_sigmoid(logit);
    if (lane < 16) shares[token * SHARES + STREAMS + lane] = mixed;
    return;
  }
  const bool real = threadIdx.x * 8 < HIDDEN;
  float out[8] = {}, squares = 0.f;
#pragma unroll
  for (int j = 0; j < STREAMS; j++) {
    const float taken = __shfl_sync(ALL_LANES, fast_sigmoid(logit) + eps, j);
#pragma unroll
    for (int i = 0; i < 8; i++) out[i] = fmaf(taken, v[j][i], out[i]);
  }
#pragma unroll
  for (int i = 0; i < 8; i++) squares = fmaf(out[i], out[i], squares);
  squares_of[threadIdx.x / 32] = lanes_sum(real ? squares : 0.f);
  sync_first<WORKERS>();
  squares = lanes_sum(lane < WORKERS / 32 ? squares_of[lane] : 0.f);
  const float factor = rsqrtf(fmaf(squares, 1.f / HIDDEN, norm_eps));
#pragma unroll
  for (int i = 0; i < 8; i++) out[i] = out[i] * factor * gains[i];
  if (real) x[token * (HIDDEN / 8) + threadIdx.x] = pack_bf16x8(out);
}
