// A block per token lists its `most` best entries in order of position; a tie goes to the earlier.
//
// Three histograms, of 11, 11 and 10 bits, find the worst score that is kept. Each warp then counts
// what it keeps of its own stretch of the entries, and writes that after the warps before it.
#include "common.cuh"

constexpr int THREADS = 1024, WARPS = THREADS / 32, BINS = 2 * THREADS;

KERNEL(THREADS, 1)
top(const float* all_scores, const int* count, const int* positions, int* all_picks,
    int first_token, int pitch, int ratio, int most) {
  __shared__ int histogram[BINS], found[2];
  pdl_release();
  const int token = first_token + blockIdx.x, lane = threadIdx.x % 32;
  if (token >= load_fresh(count)) return blockIdx.x ? void() : pdl_wait();
  const int visible = (load_fresh(positions + token) + 1) / ratio;
  int* picks = all_picks + (size_t)token * most;
  pdl_wait();
  if (visible <= most) {
    for (int i = threadIdx.x; i < most; i += THREADS) picks[i] = i < visible ? i : -1;
    return;
  }

  // Calls `run` with the keys of four adjacent entries, in all lanes alike. 0 is past the end.
  const int stretch = divide_up(visible, WARPS * 128) * 128, begin = threadIdx.x / 32 * stretch;
  auto visit = [&](auto run) {
    constexpr int AT_ONCE = 4;  // loads in flight
    const int end = min(begin + stretch, visible);
    for (int base = begin; base < end; base += AT_ONCE * 128) {
      float v[AT_ONCE][4];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
        if (base + i * 128 + lane * 4 < end)
          load_floats<4>(v[i], all_scores + (size_t)blockIdx.x * pitch + base + i * 128 + lane * 4);
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int first = base + i * 128 + lane * 4;
        u32 keys[4];
#pragma unroll
        for (int j = 0; j < 4; j++) keys[j] = first + j < end ? sort_key(v[i][j]) : 0;
        if (base + i * 128 < end) run(first, keys);
      }
    }
  };

  u32 worst = 0, known = 0;  // the bits found so far, and their mask
  int wanted = most;         // among the entries that have those bits
  for (int round = 0; round < 3; round++) {
    const int shift = max(21 - 11 * round, 0);
    const u32 mask = ~known >> shift;
    histogram[threadIdx.x] = histogram[THREADS + threadIdx.x] = 0;
    __syncthreads();
    visit([&](int, const u32* keys) {
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (keys[j] && (keys[j] & known) == worst)
          atomicAdd(histogram + (keys[j] >> shift & mask), 1);
    });
    __syncthreads();
    const int bin = BINS - 1 - 2 * threadIdx.x, upper = histogram[bin], lower = histogram[bin - 1];
    int total = 0;
    const int above = sum_before<THREADS>(upper + lower, total);
    if (above < wanted && wanted <= above + upper + lower) {
      const bool in_upper = wanted <= above + upper;
      found[0] = in_upper ? bin : bin - 1, found[1] = wanted - above - (in_upper ? 0 : upper);
    }
    __syncthreads();
    worst |= (u32)found[0] << shift, known |= mask << shift, wanted = found[1];
  }

  int better = 0, tied = 0, total = 0;
  visit([&](int, const u32* keys) {
#pragma unroll
    for (int j = 0; j < 4; j++) better += keys[j] > worst, tied += keys[j] == worst;
  });
  better = __shfl_sync(ALL_LANES, sum_before<THREADS>(better, total), 0), total = 0;
  tied = __shfl_sync(ALL_LANES, sum_before<THREADS>(tied, total), 0);
  visit([&](int first, const u32* keys) {
    int mine = 0;  // the better ones, and above 16 bits the tied
#pragma unroll
    for (int j = 0; j < 4; j++) mine += (keys[j] > worst) + ((keys[j] == worst) << 16);
    const int through = lanes_through(mine), all = __shfl_sync(ALL_LANES, through, 31);
    int before = better + (through - mine) % 65536, ties = tied + (through - mine) / 65536;
#pragma unroll
    for (int j = 0; j < 4; j++) {
      if (keys[j] > worst || (keys[j] == worst && ties < wanted))
        picks[before + min(ties, wanted)] = first + j;
      before += keys[j] > worst, ties += keys[j] == worst;
    }
    better += all % 65536, tied += all / 65536;
  });
}
