// An all-reduce through the mailbox, fused with what add_norm.cu does, and with that kernel's bits.
// The `BlockOutput` is this rank's part.
//
// One SM is slow to send and poll a whole row, so a token's threads are spread over several blocks.
// Their warps pass each other their sums of squares through global memory.
//
//   HIDDEN, THREADS, NORM  as in add_norm.cu
//   BLOCKS                 for each token; it divides the number of warps
#include "block_output.cuh"
#include "mailbox.cuh"

constexpr int WARPS = THREADS / 32, LINES = (HIDDEN + 255) / 256;
constexpr int PASSES = (LINES + WARPS - 1) / WARPS;

// `block_sum` for a token's warps. Each word of `posted` holds a warp's sum and its round.
DEVICE float token_sum(float v, u64* posted, int warp, u32 round) {
  if constexpr (BLOCKS == 1) return block_sum<WARPS>(v);
  const int lane = threadIdx.x % 32;
  v = lanes_sum(v);
  if (lane == 0) store_whole(posted + warp, Mailbox::word(__float_as_uint(v), round));
  u64 found = 0;
  // The other blocks may wait for a peer for any time, so the tries are not counted.
  while (lane < WARPS && (found = load_whole(posted + lane)) >> 32 != round) trap_if_stuck(0);
  return lanes_sum(__uint_as_float(found));
}

KERNEL(THREADS / BLOCKS, 1)
all_reduce(float* residual, BlockOutput branch, const float* weight, const int* count, u16* y,
           Mailbox mailbox, u64* posted, float multiplier, float eps) {
  const size_t token = blockIdx.x / BLOCKS;
  const int thread = blockIdx.x % BLOCKS * (THREADS / BLOCKS) + threadIdx.x, warp = thread / 32;
  const bool real = token < load_fresh(count);
  // Whole warps exchange a line, so a lane beyond the row's end sends zeros.
  auto for_lines = [&](auto run) {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
      if (pass * WARPS + warp < LINES)
        run(pass, token * LINES + pass * WARPS + warp, (pass * THREADS + thread) * 8);
  };
  float v[PASSES][8], w[PASSES][8];
  for_lines([&](int pass, size_t, int column) {
    if (NORM && column < HIDDEN) load_floats<8>(w[pass], weight + column);
  });
  pdl_wait();
  // An earlier release would let a chain of these take the SMs from ranks that share the GPU.
  pdl_release();
  if (!real) return;

  const u32 round = mailbox.next_round(token * LINES + warp);  // a token's lines are in step
  uint4 own[PASSES];
  for_lines([&](int pass, size_t line, int column) {
    float sum[8] = {};
    if (column < HIDDEN) branch.sum(sum, token, column);
    mailbox.send(own[pass] = pack_bf16x8(sum), line, round);
  });
  float squares = 0.f;
  for_lines([&](int pass, size_t line, int column) {
    if (NORM && column < HIDDEN) load_floats<8>(v[pass], residual + token * HIDDEN + column);
    own[pass] = mailbox.sum(own[pass], line, round);
    if (!NORM || column >= HIDDEN) return;
    float sum[8];
    unpack_bf16x8(sum, own[pass]);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      v[pass][i] = fmaf(multiplier, sum[i], v[pass][i]);
      squares = fmaf(v[pass][i], v[pass][i], squares);
    }
  });

  float scale = 0.f;
  if (NORM)
    scale = rsqrtf(fmaf(token_sum(squares, posted + token * 32, warp, round), 1.f / HIDDEN, eps));
  for_lines([&](int pass, size_t line, int column) {
    mailbox.end_round(line, round);
    if (column >= HIDDEN) return;
    if (NORM) {
      store_floats<8>(residual + token * HIDDEN + column, v[pass]);
#pragma unroll
      for (int i = 0; i < 8; i++) v[pass][i] = v[pass][i] * scale * w[pass][i];
      own[pass] = pack_bf16x8(v[pass]);
    }
    *(uint4*)(y + token * HIDDEN + column) = own[pass];
  });
}
