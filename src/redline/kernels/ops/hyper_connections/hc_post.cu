// The part of a hyper-connection after attention or the MLP. It mixes the four residual streams and
// adds the `BlockOutput` to them. It also computes partial sums of the next connection's logits.
//
// A block takes one segment of the columns, and keeps that part of the projection in registers.
// Lane 4 g + t has eight columns of token g. hc_pre.cu adds the segments' sums in order.
//
// The streams and this connection's logits are settled, so the long chain of Sinkhorn iterations
// runs before pdl_wait().
//
//   LOGITS  the next connection's logits; 0 if nothing reads the streams next
#include "block_output.cuh"

constexpr int STREAMS = 4, WARPS = 4, THREADS = WARPS * 32, AT_ONCE = 8;  // AT_ONCE counts tokens
constexpr int SEGMENT = WARPS * 32, SEGMENTS = HIDDEN / SEGMENT;
constexpr int COEFFICIENTS = STREAMS + STREAMS * STREAMS, EIGHTS = (LOGITS + 7) / 8;

// Scales the rows of a square matrix to sum to one, or with strides (1, STREAMS) its columns.
template <int BETWEEN, int WITHIN>
DEVICE void normalize(float* matrix, float eps) {
#pragma unroll
  for (int i = 0; i < STREAMS; i++) {
    float* v = matrix + i * BETWEEN;
    const float factor =
        fast_reciprocal((v[0] + v[WITHIN]) + (v[2 * WITHIN] + v[3 * WITHIN] + eps));
#pragma unroll
    for (int j = 0; j < STREAMS; j++) v[j * WITHIN] *= factor;
  }
}

// Turns logits into coefficients in place: STREAMS for the output, then the mixing matrix.
DEVICE void make_coefficients(float* coefficients, int rounds, float eps) {
  float* matrix = coefficients + STREAMS;
#pragma unroll
  for (int i = 0; i < STREAMS; i++) {
    float* v = matrix + i * STREAMS;
    const float top = fmaxf(fmaxf(v[0], v[1]), fmaxf(v[2], v[3]));
#pragma unroll
    for (int j = 0; j < STREAMS; j++) v[j] = fast_exp2((v[j] - top) * LOG2_E);
    coefficients[i] = 2.f * fast_sigmoid(coefficients[i]);
  }
  normalize<STREAMS, 1>(matrix, 0.f);
#pragma unroll
  for (int i = 0; i < STREAMS * STREAMS; i++) matrix[i] += eps;
  normalize<1, STREAMS>(matrix, eps);
#pragma unroll 1
  for (int round = 1; round < rounds; round++)
    normalize<STREAMS, 1>(matrix, eps), normalize<1, STREAMS>(matrix, eps);
}

// Splits two fp32 numbers into a bf16 pair and a bf16 pair of the remainders. Together these keep
// 16 bits of each number.
DEVICE void split_pair(float* v) {
  const u32 high = to_bf16x2(v[0], v[1]);
  v[1] = __uint_as_float(to_bf16x2(v[0] - low_bf16(high), v[1] - high_bf16(high)));
  v[0] = __uint_as_float(high);
}

KERNEL(THREADS, 2)
hc_post(float* streams, BlockOutput branch, const float* logits, const float* projection,
        const int* count, float* sums, int rounds, float eps) {
  // Partial logits, and in column 31 the sum of squares.
  __shared__ float by_warp[WARPS][AT_ONCE][32 + 4];
  pdl_release();
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int segment = blockIdx.x % SEGMENTS, column = segment * SEGMENT + warp * 32 + t * 8;
  const int first_token = blockIdx.x / SEGMENTS * AT_ONCE, tokens = load_fresh(count);
  if (first_token >= tokens) return blockIdx.x ? void() : pdl_wait();
  float w[EIGHTS + !EIGHTS][STREAMS * 8];
#pragma unroll
  for (int i = 0; i < EIGHTS * STREAMS; i++) {
    const int logit = min(i / STREAMS * 8 + g, LOGITS - 1);
    load_floats<8>(w[i / STREAMS] + i % STREAMS * 8,
                   projection + (logit * STREAMS + i % STREAMS) * HIDDEN + column);
  }
  if (!PARTS) pdl_wait();

  for (int base = first_token; base < tokens; base += gridDim.x / SEGMENTS * AT_ONCE) {
    const size_t token = min(base + g, tokens - 1);
    float* mine = streams + token * STREAMS * HIDDEN + column;
    float v[STREAMS * 8], coefficients[COEFFICIENTS];
    if (PARTS) load_floats<COEFFICIENTS>(coefficients, logits + token * COEFFICIENTS);
#pragma unroll
    for (int j = 0; j < STREAMS; j++) load_floats<8>(v + 8 * j, mine + j * HIDDEN);
    if (PARTS) make_coefficients(coefficients, rounds, eps);
    if (base == first_token) {
#pragma unroll
      for (int i = 0; i < EIGHTS * 16; i++) split_pair(w[i / 16] + i % 16 * 2);
    }
    if constexpr (PARTS > 0) {
      float output[8];
      pdl_wait();
      branch.sum(output, token, column);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float old[STREAMS] = {v[i], v[8 + i], v[16 + i], v[24 + i]};
#pragma unroll
        for (int k = 0; k < STREAMS; k++) {
          v[8 * k + i] = coefficients[k] * output[i];
#pragma unroll
          for (int j = 0; j < STREAMS; j++)
            v[8 * k + i] = fmaf(coefficients[STREAMS + j * STREAMS + k], old[j], v[8 * k + i]);
        }
      }
#pragma unroll
      for (int j = 0; j < STREAMS; j++)
        if (base + g < tokens) store_floats<8>(mine + j * HIDDEN, v + 8 * j);
    }
    if (!LOGITS) continue;

    // The A operand's top rows are the weights' bf16 parts, and its bottom rows are their
    // remainders.
    float squares = 0.f, dots[EIGHTS + !EIGHTS][2][4] = {};
#pragma unroll
    for (int i = 0; i < STREAMS * 8; i += 4) {
      squares +=
          fmaf(v[i], v[i], v[i + 1] * v[i + 1]) + fmaf(v[i + 2], v[i + 2], v[i + 3] * v[i + 3]);
      split_pair(v + i), split_pair(v + i + 2);
#pragma unroll
      for (int n = 0; n < 2 * EIGHTS; n++) {
        const float* four = w[n / 2] + i;
        const u32 a[4] = {__float_as_uint(four[0]), __float_as_uint(four[1]),
                          __float_as_uint(four[2]), __float_as_uint(four[3])};
        mma(dots[n / 2][n % 2], a, __float_as_uint(v[i + n % 2]),
            __float_as_uint(v[i + 2 + n % 2]));
      }
    }
    squares = lanes_sum<1, 4>(squares);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * EIGHTS; i++) {
      const float (*c)[4] = dots[i / 2];
      const int j = i % 2;
      by_warp[warp][2 * t + j][i / 2 * 8 + g] = c[0][j] + (c[0][2 + j] + (c[1][j] + c[1][2 + j]));
    }
    if (t == 0) by_warp[warp][g][31] = squares;
    __syncthreads();
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = warp; i < warp + AT_ONCE; i += WARPS) {
      float sum = 0.f;
#pragma unroll
      for (int from = 0; from < WARPS; from++) sum += by_warp[from][i][lane < LOGITS ? lane : 31];
      if (base + i < tokens) sums[((size_t)(base + i) * SEGMENTS + segment) * 32 + lane] = sum;
    }
  }
}
