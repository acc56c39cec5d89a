// A hyper-connection; reference.py has the maths. It mixes the four residual streams and adds the
// `BlockOutput` to them. It then reads the next block's input from them, and the logits of the
// coefficients for that block's output. The streams cross the memory bus once in each direction.
//
// A block takes one segment of the columns, and keeps that part of the projection in registers. A
// *group* has a block for each segment, and takes eight tokens in each turn. Lane 4 g + t has eight
// columns of token g. Once in a turn, a group's blocks exchange their *sums*: the products of the
// streams with each other, which give both norms, and with the projection. So a group's blocks must
// run at the same time, but no group waits for another.
//
// The streams and this connection's logits are settled, so the long chain of Sinkhorn iterations
// runs before pdl_wait().
//
//   LOGITS  the next connection's logits: 24, or 4 at the model's end; 0 if nothing is read
//   WARPS   4 or 8; both add the sums in the same order
//   LOOPS   whether a group may have to take more than one turn
//   HELPER  whether a further warp runs those iterations, while the others load the projection
#include "block_exchange.cuh"
#include "block_output.cuh"
#include "sectors.cuh"
#include "sinkhorn.cuh"

constexpr int THREADS = WARPS * 32, AT_ONCE = 8;  // AT_ONCE counts tokens
constexpr int SEGMENT = WARPS * 32, SEGMENTS = HIDDEN / SEGMENT, EIGHTS = (LOGITS + 7) / 8;
constexpr int PRODUCTS = STREAMS * (STREAMS + 1) / 2, SUMS = PRODUCTS + LOGITS;
constexpr int PITCH = 36, SLOT = AT_ONCE * PITCH;  // in the exchange; SLOT is also in gpu.py

// Calls `run(index, j, k)` for each product of two streams.
template <typename Run>
DEVICE void for_products(Run run) {
#pragma unroll
  for (int j = 0; j < STREAMS; j++)
#pragma unroll
    for (int k = 0; k <= j; k++) run(j * (j + 1) / 2 + k, j, k);
}

// Splits two fp32 numbers into a bf16 pair and a bf16 pair of the remainders. Together these keep
// 16 bits of each number.
DEVICE void split_pair(u32* to, const float* v) {
  to[0] = to_bf16x2(v[0], v[1]);
  to[1] = to_bf16x2(v[0] - low_bf16(to[0]), v[1] - high_bf16(to[0]));
}

// One warp's columns of the projection. An A operand's top rows are eight logits' bf16 parts, and
// its bottom rows are their remainders.
struct Projection {
  u32 operands[EIGHTS + !EIGHTS][STREAMS * 8];

  DEVICE void load(const float* columns) {
#pragma unroll
    for (int i = 0; i < EIGHTS * STREAMS; i++) {
      const int logit = min(i / STREAMS * 8 + (int)threadIdx.x % 32 / 4, LOGITS - 1);
      float v[8];
      load_interleaved(v, columns + (logit * STREAMS + i % STREAMS) * HIDDEN);
#pragma unroll
      for (int j = 0; j < 8; j++)
        operands[i / STREAMS][i % STREAMS * 8 + j] = __float_as_uint(v[j]);
    }
  }

  DEVICE void split() {
#pragma unroll
    for (int i = 0; i < EIGHTS * 16; i++) {
      u32* pair = operands[i / 16] + i % 16 * 2;
      const float v[2] = {__uint_as_float(pair[0]), __uint_as_float(pair[1])};
      split_pair(pair, v);
    }
  }

  // Stores the warp's part of each token's sums.
  DEVICE void multiply(float (*sums)[PITCH], const float* v) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    float dots[EIGHTS + !EIGHTS][2][4] = {};
#pragma unroll
    for (int i = 0; i < STREAMS * 8; i += 4) {
      u32 b[4];
      split_pair(b, v + i), split_pair(b + 2, v + i + 2);
#pragma unroll
      for (int n = 0; n < 2 * EIGHTS; n++)
        mma(dots[n / 2][n % 2], operands[n / 2] + i, b[n % 2], b[2 + n % 2]);
    }
    for_products([&](int index, int j, int k) {
      float product = 0.f;
#pragma unroll
      for (int i = 0; i < 8; i++) product = fmaf(v[8 * j + i], v[8 * k + i], product);
      sums[g][index] = lanes_sum<1, 4>(product);
    });
#pragma unroll
    for (int i = 0; i < 2 * EIGHTS; i++) {
      const float (*c)[4] = dots[i / 2];
      const int j = i % 2;
      sums[2 * t + j][PRODUCTS + i / 2 * 8 + g] = c[0][j] + (c[0][2 + j] + (c[1][j] + c[1][2 + j]));
    }
  }
};

struct ReadWeights {
  const float *projection, *offsets, *scales, *gain;
  float eps, norm_eps;
};

// Turns a token's sums into the factors of its streams in the next block's input. A warp does this.
// Every block needs the first COMMON sums, and the blocks share out the other logits. Lanes i and
// 16 + i each add half of the segments, for one sum in each pass.
struct Totals {
  static constexpr int COMMON = PRODUCTS + STREAMS;
  static constexpr int PASSES = (COMMON + (SUMS - COMMON + SEGMENTS - 1) / SEGMENTS + 15) / 16;
  static constexpr int JOINED = 8 / WARPS;  // the segments in 256 columns, which are added first
  static constexpr int WORDS = (HIDDEN + 511) / 512 * JOINED;
  int indices[PASSES];
  float offsets[PASSES], scales[PASSES];

  DEVICE void prepare(const ReadWeights& read, int segment) {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int own = 16 * pass + threadIdx.x % 16;
      indices[pass] = own < COMMON ? own : COMMON + (own - COMMON) * SEGMENTS + segment;
      const int logit = min(max(indices[pass] - PRODUCTS, 0), LOGITS - 1);
      offsets[pass] = load_fresh(read.offsets + logit);
      scales[pass] = load_fresh(read.scales + min(logit / STREAMS, 2));
    }
  }

  static DEVICE float receive(u64* sum, u32 turn) {
    auto segment = [](int i) -> int {
      return (i / JOINED * 2 + threadIdx.x % 32 / 16) * JOINED + i % JOINED;
    };
    u32 words[WORDS];
    BlockExchange{sum, turn}.poll<WORDS>(words, [&](int i) {
      return HIDDEN % 512 == 0 || segment(i) < SEGMENTS ? segment(i) * SLOT : -1;
    });
    float total = 0.f;
#pragma unroll
    for (int i = 0; i < WORDS; i += JOINED)
      total +=
          __uint_as_float(words[i]) + (JOINED > 1 ? __uint_as_float(words[i + JOINED - 1]) : 0.f);
    return lanes_sum<16, 32>(total);
  }

  DEVICE void finish(float* factors, float* logits, u64* sums, u32 turn,
                     const ReadWeights& read) const {
    const int lane = threadIdx.x % 32;
    float products[PRODUCTS], weights[STREAMS], norm;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const float total = receive(sums + min(indices[pass], SUMS - 1), turn);
      if (pass == 0) {
#pragma unroll
        for (int i = 0; i < PRODUCTS; i++) products[i] = __shfl_sync(ALL_LANES, total, i);
        const float squares = (products[0] + products[2]) + (products[5] + products[9]);
        norm = rsqrtf(fmaf(squares, 1.f / (STREAMS * HIDDEN), read.norm_eps));
      }
      const float logit = fmaf(total * norm, scales[pass], offsets[pass]);
      if (lane < 16 && indices[pass] >= COMMON && indices[pass] < SUMS)
        logits[indices[pass] - COMMON] = logit;
#pragma unroll
      for (int j = 0; j < STREAMS * (pass == 0); j++)
        weights[j] = __shfl_sync(ALL_LANES, fast_sigmoid(logit) + read.eps, PRODUCTS + j);
    }
    float squares = 0.f;
    for_products([&](int index, int j, int k) {
      squares = fmaf(weights[j] * weights[k] * (j == k ? 1.f : 2.f), products[index], squares);
    });
    norm = rsqrtf(fmaf(fmaxf(squares, 0.f), 1.f / HIDDEN, read.norm_eps));
#pragma unroll
    for (int j = 0; j < STREAMS; j++) factors[j] = weights[j] * norm;
  }
};

// Mixes a lane's columns of the streams, in place.
DEVICE void mix(float* v, const float* matrix) {
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const float old[STREAMS] = {v[i], v[8 + i], v[16 + i], v[24 + i]};
#pragma unroll
    for (int k = 0; k < STREAMS; k++) {
      v[8 * k + i] = matrix[k] * old[0];
#pragma unroll
      for (int j = 1; j < STREAMS; j++)
        v[8 * k + i] = fmaf(matrix[j * STREAMS + k], old[j], v[8 * k + i]);
    }
  }
}

// Prefetches a block's segment of eight tokens' rows of the branch into L2.
DEVICE void prefetch(const BlockOutput& branch, int first, int tokens, int column) {
  const int token = first + threadIdx.x / (THREADS / AT_ONCE),
            row = threadIdx.x % (THREADS / AT_ONCE);
  if (token < tokens && row < PARTS + SHARED)
    prefetch_l2(branch.row(token, row) + column, 2 * SEGMENT);
}

// `exchange` has two slots for each block, and `turns` counts the turns that it has ever taken.
// `rows` is the tensors' length, which `count` may fall short of.
KERNEL(THREADS + 32 * HELPER, HELPER ? 1 : 8 / WARPS)
hc_mix(float* streams, BlockOutput branch, const float* old_logits, int rounds, float eps,
       ReadWeights read, const int* count, u16* x, float* new_logits, u64* exchange, u32* turns,
       int rows) {
  __shared__ float by_warp[WARPS][AT_ONCE][PITCH];
  __align__(16) __shared__ float factors[AT_ONCE][STREAMS];
  __align__(16) __shared__ float coefficients[LOOPS ? THREADS : AT_ONCE][COEFFICIENTS];
  DYNAMIC_SHARED(shared);
  pdl_release();
  const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int segment = blockIdx.x % SEGMENTS, column = segment * SEGMENT + warp * 32 + t * 8;
  const int stride = gridDim.x / SEGMENTS * AT_ONCE, first_token = blockIdx.x / SEGMENTS * AT_ONCE;
  const int tokens = load_fresh(count);

  // A thread makes the coefficients of the group's token `index`, counted from `base`.
  auto prepare_coefficients = [&](int base, int index) {
    const int token = base + index / AT_ONCE * stride + index % AT_ONCE;
    if (token >= (LOOPS ? tokens : rows)) return;
    float made[COEFFICIENTS];
    load_floats<COEFFICIENTS>(made, old_logits + token * COEFFICIENTS);
    make_coefficients(made, rounds, eps);
    store_floats<COEFFICIENTS>(coefficients[index], made);
  };
  if (PARTS && !LOOPS && warp == WARPS * HELPER)
    prepare_coefficients(first_token, threadIdx.x % 32);
  if (first_token >= tokens) return blockIdx.x ? void() : pdl_wait();
  if (HELPER && warp == WARPS) return __syncthreads();

  Projection projection;
  Totals totals;
  float gains[8], v[STREAMS * 8];
  if (LOGITS) {
    projection.load(read.projection + column);
    load_interleaved(gains, read.gain + column), totals.prepare(read, segment);
  }
  if (!PARTS) pdl_wait();
  auto streams_of = [&](int base) {
    return streams + (size_t)min(base + g, tokens - 1) * STREAMS * HIDDEN + column;
  };
  // With LOOPS, each thread copies its next turn's columns of the streams to shared memory.
  uint4* stage = (uint4*)shared + threadIdx.x;
  auto fetch = [&](int base) {
    const float* from = streams_of(base) - t % 2 * 4;
#pragma unroll
    for (int i = 0; i < 2 * STREAMS; i++)
      if (base < tokens) copy_async_16(stage + i * THREADS, from + i / 2 * HIDDEN + i % 2 * 8);
  };
  __align__(16) float old[STREAMS * 8];
  if (LOOPS) fetch(first_token);
#pragma unroll
  for (int j = 0; j < STREAMS * !LOOPS; j++)
    load_interleaved(old + 8 * j, streams_of(first_token) + j * HIDDEN);
  projection.split();
  if (!LOOPS) {
    __syncthreads();
    if (PARTS) mix(old, coefficients[min(g, tokens - 1 - first_token)] + STREAMS);
    // Without this store, the assembler would move all of the above to after the wait.
    u32 any = 0;
#pragma unroll
    for (int i = 0; i < STREAMS * 8; i++) any |= __float_as_uint(old[i]);
#pragma unroll
    for (int i = 0; i < EIGHTS * 16; i++) any |= projection.operands[i / 16][i % 16 * 2 + 1];
    by_warp[warp][0][threadIdx.x % 32] = __uint_as_float(any);
  }
  pdl_wait();
  const u32 taken = LOGITS ? load_fresh(turns + blockIdx.x) : 0;
  auto slots = [&](u32 turn) {
    return exchange + (blockIdx.x / SEGMENTS * 2 + turn % 2) * SEGMENTS * SLOT;
  };

  // Each pass reads the last turn's tokens, and then writes this turn's.
  const int own_turns = LOOPS ? divide_up(tokens - first_token, stride) : 1;
#pragma unroll(LOOPS ? 1 : 2)
  for (int done = 0; done <= own_turns; done++) {
    const int base = first_token + done * stride, last = base - stride;
    float output[8];
    if (PARTS && done < own_turns) {
      if (LOOPS && done % (THREADS / AT_ONCE) == 0) prepare_coefficients(base, threadIdx.x);
      if (LOOPS) prefetch(branch, base + stride, tokens, segment * SEGMENT);
      branch.sum(output, min(base + g, tokens - 1), column);
    }

    if (LOGITS && done) {
      const u32 turn = taken + done;
#pragma unroll 1
      for (int i = warp; i < min(AT_ONCE, tokens - last); i += WARPS)
        totals.finish(factors[i], new_logits + (last + i) * (LOGITS - STREAMS),
                      slots(turn) + i * PITCH, turn, read);
    }
    if (LOOPS || done) sync_first<THREADS>();
    if (LOGITS && done) {
      float sums[8] = {};
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < STREAMS * 8; i++)
        sums[i % 8] = fmaf(factors[g][i / 8], v[i], sums[i % 8]);
#pragma unroll
      for (int i = 0; i < 8; i += 2)
        pairs[i / 2] = to_bf16x2(sums[i] * gains[i], sums[i + 1] * gains[i + 1]);
      swap_halves<4>(pairs);
      if (last + g < tokens)
        *(uint4*)(x + (size_t)(last + g) * HIDDEN + column) =
            make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
    if (done == own_turns) break;

    const float* own = coefficients[done * AT_ONCE % THREADS + min(g, tokens - 1 - base)];
    if (LOOPS) {
      wait_for_copies();
#pragma unroll
      for (int i = 0; i < 2 * STREAMS; i++) *(uint4*)(old + 4 * i) = stage[i * THREADS];
      if (PARTS) mix(old, own + STREAMS);
      fetch(base + stride);
    }
    // This adds no bit. It keeps the assembler from delaying the load of `taken`.
    if (PARTS && !LOOPS)
      output[0] = __uint_as_float(__float_as_uint(output[0]) | (taken & rows >> 31));
    if (PARTS) swap_halves<8>(output);
#pragma unroll
    for (int i = 0; i < STREAMS * 8; i++)
      v[i] = PARTS ? fmaf(own[i / 8], output[i % 8], old[i]) : old[i];
    if (LOGITS) projection.multiply(by_warp[warp], v);
    sync_first<THREADS>();
#pragma unroll 1
    for (int i = threadIdx.x; LOGITS && i < min(AT_ONCE, tokens - base) * PITCH; i += THREADS) {
      float halves[2] = {};
#pragma unroll
      for (int from = 0; from < WARPS; from++) halves[from / 4] += (&by_warp[from][0][0])[i];
      const u32 word = __float_as_uint(halves[0] + halves[1]), turn = taken + done + 1;
      BlockExchange{slots(turn), turn}.publish<1>(segment * SLOT + i, &word);
    }
#pragma unroll
    for (int j = 0; j < STREAMS; j++)
      if (PARTS && base + g < tokens) store_interleaved(streams_of(base) + j * HIDDEN, v + 8 * j);
  }
  if (LOGITS && threadIdx.x == 0) turns[blockIdx.x] = taken + own_turns;
}
