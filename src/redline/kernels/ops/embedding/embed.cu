// The first kernel of a step. One block per token writes the token's embedding as its residual, and
// records the token in the history.
#include "common.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
embed(const u16* table, const int* count, const int* token_ids, const int* rows, const int* slots,
      const int* last_tokens, int* history, float* residual, int hidden, float multiplier) {
  // Releasing only after the wait lets every later kernel read the step's description at once.
  pdl_wait();
  pdl_release();
  const int token = blockIdx.x;
  if (token >= load_fresh(count)) return;
  int id = load_fresh(token_ids + token);
  if (id < 0) id = load_fresh(last_tokens + load_fresh(rows + token));
  if (threadIdx.x == 0) history[load_fresh(slots + token)] = id;
  for (int column = threadIdx.x * 8; column < hidden; column += THREADS * 8) {
    float v[8];
    unpack_bf16x8(v, *(const uint4*)(table + (size_t)id * hidden + column));
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] *= multiplier;
    store_floats<8>(residual + (size_t)token * hidden + column, v);
  }
}
