// The first kernel of a step. One block per token writes the token's embedding as its residual, and
// records the token in the history.
//
//   FEATURES  whether an image's token takes a row of the vision tower's outputs instead
#include "common.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
embed(const u16* table, const int* count, const int* token_ids, const int* rows, const int* slots,
#if FEATURES
      const u16* features, const int* feature_rows,
#endif
      const int* last_tokens, int* history, float* residual, int hidden, float multiplier) {
  // Releasing only after the wait lets every later kernel read the step's description at once.
  pdl_wait();
  pdl_release();
  const int token = blockIdx.x;
  if (token >= load_fresh(count)) return;
  int id = load_fresh(token_ids + token);
  if (id < 0) id = load_fresh(last_tokens + load_fresh(rows + token));
  if (threadIdx.x == 0) history[load_fresh(slots + token)] = id;
#if FEATURES
  const int feature = load_fresh(feature_rows + token);
  if (feature >= 0) table = features, id = feature, multiplier = 1.f;
#endif
  for (int column = threadIdx.x * 8; column < hidden; column += THREADS * 8) {
    float v[8];
    const uint4* from = (const uint4*)(table + (size_t)id * hidden + column);
#if FEATURES
    unpack_bf16x8(v, load_fresh(from));
#else
    unpack_bf16x8(v, *from);
#endif
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] *= multiplier;
    store_floats<8>(residual + (size_t)token * hidden + column, v);
  }
}
