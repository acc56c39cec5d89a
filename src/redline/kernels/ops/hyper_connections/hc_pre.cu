// The part of a hyper-connection before attention or the MLP, with one block per token. It takes a
// weighted sum of the four residual streams, and norms it. It also finishes the logits from which
// the next hc_post.cu makes its coefficients.
//
//   HIDDEN  the width of one stream
//   LOGITS  24, or 4 at the model's end
#include "common.cuh"

constexpr int STREAMS = 4, WARPS = (HIDDEN + 255) / 256, THREADS = WARPS * 32;
constexpr int SEGMENTS = HIDDEN / 128;

KERNEL(THREADS, 1)
hc_pre(const float* streams, const float* sums, const float* offsets, const float* scales,
       const float* gain, const int* count, uint4* x, float* post_logits, float eps,
       float norm_eps) {
  __shared__ float by_warp[WARPS][32], squares_of[WARPS];
  pdl_release();
  const size_t token = blockIdx.x;
  if (token >= load_fresh(count)) return token ? void() : pdl_wait();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, own = min(lane, LOGITS - 1);
  const int column = min((int)threadIdx.x * 8, HIDDEN - 8);
  const float offset = load_fresh(offsets + own),
              scale = load_fresh(scales + min(own / STREAMS, 2));
  float gains[8], v[STREAMS][8], parts[2] = {}, sum = 0.f;
  load_floats<8>(gains, gain + column);
  pdl_wait();
#pragma unroll
  for (int i = 0; i < 2; i++)
    if (2 * warp + i < SEGMENTS)
      parts[i] = load_fresh(sums + (token * SEGMENTS + 2 * warp + i) * 32 + lane);
#pragma unroll
  for (int j = 0; j < STREAMS; j++)
    load_floats<8>(v[j], streams + (token * STREAMS + j) * HIDDEN + column);
  by_warp[warp][lane] = parts[0] + parts[1];
  __syncthreads();
#pragma unroll
  for (int from = 0; from < WARPS; from++) sum += by_warp[from][lane];
  const float mean_square = __shfl_sync(ALL_LANES, sum, 31) * (1.f / (STREAMS * HIDDEN));
  const float logit = fmaf(sum * rsqrtf(mean_square + norm_eps), scale, offset);
  if (threadIdx.x >= STREAMS && threadIdx.x < LOGITS)
    post_logits[token * (LOGITS - STREAMS) + lane - STREAMS] = logit;

  const bool real = threadIdx.x * 8 < HIDDEN;
  float out[8] = {}, squares = 0.f;
#pragma unroll
  for (int j = 0; j < STREAMS; j++) {
    const float read_weight = __shfl_sync(ALL_LANES, fast_sigmoid(logit) + eps, j);
#pragma unroll
    for (int i = 0; i < 8; i++) out[i] = fmaf(read_weight, v[j][i], out[i]);
  }
#pragma unroll
  for (int i = 0; i < 8; i++) squares = fmaf(out[i], out[i], squares);
  squares = lanes_sum(real ? squares : 0.f);
  if (lane == 0) squares_of[warp] = squares;
  __syncthreads();
  squares = lanes_sum(lane < WARPS ? squares_of[lane] : 0.f);
  const float factor = rsqrtf(fmaf(squares, 1.f / HIDDEN, norm_eps));
#pragma unroll
  for (int i = 0; i < 8; i++) out[i] = out[i] * factor * gains[i];
  if (real) x[token * (HIDDEN / 8) + threadIdx.x] = pack_bf16x8(out);
}
