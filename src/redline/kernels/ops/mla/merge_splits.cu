// Merges the splits that the blocks of sparse_attention.cu have stored. A thread takes two values
// of a query row.
#include "splits.cuh"

constexpr int THREADS = 64, BLOCKS = VALUES / 2 / THREADS;  // must match gpu.py

KERNEL(THREADS, 8)
merge_splits(const Stored* all_stored, Rotations rotations, Tokens tokens, MaskedTokens masked,
             u32* out, int ratio, int top_k) {
  pdl_release();
  const int query = blockIdx.x / BLOCKS, token = query / HEADS, lane = threadIdx.x % 32;
  const int count = load_fresh(tokens.count), position = load_fresh(tokens.positions + token);
  if (token >= count || masked.has(token, position)) return blockIdx.x ? void() : pdl_wait();
  const int splits = SeenRows(token, 0, position, tokens, ratio, top_k).splits;
  const int pair = blockIdx.x % BLOCKS * THREADS + threadIdx.x, rotated = pair - (VALUES / 2 - 32);
  Rotation back = {WINDOW && rotated >= 0};
  if (back.rotates) rotations.inverse(back.cos[0], back.sin[0], rotated, position);
  const Stored& stored = all_stored[query];
  pdl_wait();

  // The slots past the last split change no bit. Without a branch, the splits' work overlaps.
  uint2 softmax = {__float_as_uint(-1e30f), 0}, sums[MAX_SPLITS] = {};
  if (lane < splits) softmax = load_fresh(stored.softmax + lane);
#pragma unroll
  for (int i = 0; i < MAX_SPLITS; i++)
    if (i < splits) sums[i] = load_fresh(stored.sums[i] + pair);
  Merged<2> merged;
#pragma unroll
  for (int i = 0; i < MAX_SPLITS; i++) {
    if (i % 8 == 0 && i >= splits) break;
    const float next[2] = {__uint_as_float(sums[i].x), __uint_as_float(sums[i].y)};
    merged.add(__uint_as_float(__shfl_sync(ALL_LANES, softmax.x, i)),
               __uint_as_float(__shfl_sync(ALL_LANES, softmax.y, i)), next);
  }
  const float factor = fast_reciprocal(merged.total);
  float v[8] = {merged.sums[0] * factor, merged.sums[1] * factor};
  back.apply(v);
  out[(size_t)query * (VALUES / 2) + pair] = to_bf16x2(v[0], v[1]);
}
