// Folds the splits that the pieces of attend.cu have stored. A warp has 16 values of 8 heads.
//
//   AT_ONCE  splits that are loaded together
#include "splits.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32, BLOCKS = VALUES / 16 / WARPS;  // gpu.py

KERNEL(THREADS, AT_ONCE < MAX_SPLITS ? 8 : 3)
merge_splits(const Stored* all_stored, Rotations rotations, Tokens tokens, u16* out, int ratio,
             int most, int pieces) {
  __align__(16) __shared__ Mass masses[MAX_SPLITS][8];
  pdl_release();
  const int index = blockIdx.x / (BLOCKS * TILES), tile = blockIdx.x / BLOCKS % TILES;
  const int real = load_fresh(tokens.count);
  const Unit unit(index, tokens, ratio, most);
  if (unit.token >= real) return blockIdx.x ? void() : pdl_wait();
  const int first = unit.first_split(1, pieces) - 1, count = unit.splits - first;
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
    load_floats<4>(&masses[threadIdx.x / 4][2 * t].top, &stored[threadIdx.x / 4].masses[2 * t].top);
  __syncthreads();
  Partial<1> result = {{averages[0]}, {masses[0][2 * t], masses[0][2 * t + 1]}};
  for (int base = 0; base < (AT_ONCE < MAX_SPLITS ? count : 1); base += AT_ONCE) {
    if (base) load(base);
#pragma unroll
    for (int i = 0, at = base; i < AT_ONCE; i++, at++)
      if (at && at < count)
        result.fold({{averages[i]}, {masses[at][2 * t], masses[at][2 * t + 1]}});
  }
  result.write(out, unit, tile, 16 * sixteen, rotations);
}
