// Writes a branch into the four streams, and starts on the logits with which the next reads them.
//
// A block has one segment of the columns, with that part of the projection in shared memory, and
// half a warp takes a token. read_streams.cu adds the segments' sums in order.
//
//   LOGITS  0 where nothing reads the streams next
#include "branch.cuh"

constexpr int STREAMS = 4, THREADS = 256, AT_ONCE = THREADS / 16;
constexpr int SEGMENT = 128, SEGMENTS = HIDDEN / SEGMENT, SHARES = STREAMS + STREAMS * STREAMS;

KERNEL(THREADS, 1)
write_streams(float* streams, Branch branch, const float* all_shares, const float* projection,
              const int* count, float* sums) {
  DYNAMIC_SHARED(shared);
  float4* weights = (float4*)shared;  // [LOGITS][STREAMS][2][16]
  pdl_release();
  const int tokens = load_fresh(count), segment = blockIdx.x % SEGMENTS, part = threadIdx.x % 16;
  const int first_token = blockIdx.x / SEGMENTS * AT_ONCE, column = segment * SEGMENT + part * 8;
  if (first_token >= tokens) return blockIdx.x ? void() : pdl_wait();
  for (int i = threadIdx.x; i < LOGITS * STREAMS * 32; i += THREADS)
    copy_async_16(weights + i, projection + i / 32 * HIDDEN + column + i / 16 % 2 * 4);
  wait_for_copies();
  __syncthreads();
  pdl_wait();

  for (int base = first_token + threadIdx.x / 32 * 2; base < tokens;
       base += gridDim.x / SEGMENTS * AT_ONCE) {
    const bool real = base + threadIdx.x / 16 % 2 < tokens;
    const size_t token = real ? base + threadIdx.x / 16 % 2 : base;
    float* mine = streams + token * STREAMS * HIDDEN + column;
    float v[STREAMS][8];
#pragma unroll
    for (int j = 0; j < STREAMS; j++) load_floats<8>(v[j], mine + j * HIDDEN);
    if constexpr (PARTS > 0) {
      float shares[SHARES], output[8];
      load_floats<SHARES>(shares, all_shares + token * SHARES);
      branch.sum(output, token, column);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float old[STREAMS] = {v[0][i], v[1][i], v[2][i], v[3][i]};
#pragma unroll
        for (int k = 0; k < STREAMS; k++) {
          v[k][i] = shares[k] * output[i];
#pragma unroll
          for (int j = 0; j < STREAMS; j++)
            v[k][i] = fmaf(shares[STREAMS + j * STREAMS + k], old[j], v[k][i]);
        }
      }
#pragma unroll
      for (int j = 0; j < STREAMS; j++)
        if (real) store_floats<8>(mine + j * HIDDEN, v[j]);
    }
    if (!LOGITS) continue;

    float* to = sums + (token * SEGMENTS + segment) * 32;  // the logits, and then the squares
#pragma unroll 5
    for (int logit = 0; logit <= LOGITS; logit++) {
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < 2 * STREAMS; i++) {
        const float* x = v[i / 2] + i % 2 * 4;
        const float4 w = logit < LOGITS ? weights[(logit * 2 * STREAMS + i) * 16 + part]
                                        : make_float4(x[0], x[1], x[2], x[3]);
        sum += fmaf(w.w, x[3], fmaf(w.z, x[2], fmaf(w.y, x[1], w.x * x[0])));
      }
      sum = lanes_sum<1, 16>(sum);
      if (real && part == 0) to[logit] = sum;
    }
  }
}
