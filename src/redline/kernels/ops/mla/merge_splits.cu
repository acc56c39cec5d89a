// Merges the splits that the blocks of sparse_attention.cu have stored. A warp takes 16 value
// dimensions of 8 heads.
//
//   AT_ONCE  splits that are loaded together
#include "splits.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32, BLOCKS = VALUES / 16 / WARPS;  // must match gpu.py

KERNEL(THREADS, AT_ONCE < MAX_SPLITS ? 8 : 3)
merge_splits(const Stored* all_stored, Rotations rotations, Tokens tokens, u16* out, int ratio,
             int top_k, int pieces) {
  __align__(16) __shared__ SoftmaxStats stats[MAX_SPLITS][8];
  pdl_release();
  const int index = blockIdx.x / (BLOCKS * TILES), tile = blockIdx.x / BLOCKS % TILES;
  const int real = load_fresh(tokens.count);
  const HeadTile head_tile(index, tokens, ratio, top_k);
  if (head_tile.token >= real) return blockIdx.x ? void() : pdl_wait();
  const int first = head_tile.first_split(1, pieces) - 1, count = head_tile.splits - first;
  const int sixteen = blockIdx.x % BLOCKS * WARPS + threadIdx.x / 32, t = threadIdx.x % 4;
  const Stored* stored = all_stored + stored_index(index, tile, first);
  pdl_wait();

  Average averages[AT_ONCE];
  auto load = [&](int base) {
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (base + i < count)
        averages[i] = load_record(&stored[base + i].averages[sixteen][threadIdx.x % 32]);
  };
  load(0);
  if (threadIdx.x / 4 < count)
    load_floats<4>(&stats[threadIdx.x / 4][2 * t].top, &stored[threadIdx.x / 4].stats[2 * t].top);
  __syncthreads();
  Partial<1> result = {{averages[0]}, {stats[0][2 * t], stats[0][2 * t + 1]}};
  for (int base = 0; base < (AT_ONCE < MAX_SPLITS ? count : 1); base += AT_ONCE) {
    if (base) load(base);
#pragma unroll
    for (int i = 0, at = base; i < AT_ONCE; i++, at++)
      if (at && at < count) result.merge({{averages[i]}, {stats[at][2 * t], stats[at][2 * t + 1]}});
  }
  result.write(out, head_tile, tile, 16 * sixteen, rotations);
}
