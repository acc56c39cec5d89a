// A block per token lists its `most` best entries in order of position; a tie goes to the earlier.
//
// Among many entries it first picks the `most` best peaks in the same way. The best entries are
// under those, since each of them beats every entry under a peak that is left out.
#include "common.cuh"

constexpr int THREADS = 512, BINS = 4 * THREADS;
constexpr int HELD = 8;   // chunks of four keys that a thread has in shared memory; gpu.py
constexpr int PEAK = 8;   // entries under each
constexpr int MANY = 10;  // times `most`

// Up to three histograms, of 11, 11 and 10 bits, find the worst key that is kept. Each warp has a
// stretch of adjacent chunks, and reports what it keeps after the warps before it.
template <typename Load, typename Report>
DEVICE void select(int chunks, int most, uint4* held, Load load, Report report) {
  __shared__ uint4 bins[THREADS];
  __shared__ int found[3];
  const int stretch = divide_up(chunks, THREADS);
  const int first = threadIdx.x / 32 * 32 * stretch + threadIdx.x % 32;
  auto fetch = [&](int i) { return first + 32 * i < chunks ? load(first + 32 * i) : uint4{}; };
  uint4 loaded[HELD];
#pragma unroll
  for (int i = 0; i < HELD; i++)
    if (i < stretch) loaded[i] = fetch(i);
  bins[threadIdx.x] = {};
#pragma unroll
  for (int i = 0; i < HELD; i++)
    if (i < stretch) held[i * THREADS + threadIdx.x] = loaded[i];
  __syncthreads();
  auto visit = [&](auto run) {
#pragma unroll 1
    for (int i = 0; i < stretch; i++) {
      const uint4 v = i < HELD ? held[i * THREADS + threadIdx.x] : fetch(i);
      const u32 keys[4] = {v.x, v.y, v.z, v.w};
      run(keys, 4 * (first + 32 * i));
    }
  };

  u32 worst = 0, known = 0;  // the bits found so far, and their mask
  int wanted = most;         // among the keys that have those bits
  for (int round = 0; round < 3; round++) {
    const int shift = max(21 - 11 * round, 0);
    const u32 mask = ~known >> shift;
    visit([&](const u32* keys, int) {
#pragma unroll
      for (int j = 0; j < 4; j++)
        if ((keys[j] & known) == worst) atomicAdd((int*)bins + (keys[j] >> shift & mask), 1);
    });
    __syncthreads();
    const uint4 four = bins[THREADS - 1 - threadIdx.x];
    bins[THREADS - 1 - threadIdx.x] = {};
    const int sizes[4] = {(int)four.w, (int)four.z, (int)four.y, (int)four.x};
    int total = 0, left = wanted - sum_before<THREADS>(four.x + four.y + four.z + four.w, total);
#pragma unroll
    for (int i = 0; i < 4; left -= sizes[i++])
      if (left > 0 && left <= sizes[i])
        found[0] = BINS - 1 - 4 * threadIdx.x - i, found[1] = left, found[2] = sizes[i];
    __syncthreads();
    worst |= (u32)found[0] << shift, known |= mask << shift, wanted = found[1];
    if (wanted == found[2]) break;
  }

  auto tally = [&](const u32* keys) {  // the better keys, and above those the tied
    int both = 0;
#pragma unroll
    for (int j = 0; j < 4; j++)
      if (keys[j] >= worst) both += (keys[j] & known) == worst ? 1 << 16 : 1;
    return both;
  };
  int own = 0, total = 0;
  visit([&](const u32* keys, int) { own += tally(keys); });
  int better = __shfl_sync(ALL_LANES, sum_before<THREADS>(own & 0xffff, total), 0);
  int tied = __shfl_sync(ALL_LANES, sum_before<THREADS>(own >> 16, total = 0), 0);
  visit([&](const u32* keys, int index) {
    const int mine = tally(keys), through = lanes_through(mine), before = through - mine;
    int ties_left = wanted - tied - (before >> 16);
    int place = better + (before & 0xffff) + wanted - max(ties_left, 0);
#pragma unroll
    for (int j = 0; j < 4; j++)
      if (keys[j] >= worst && ((keys[j] & known) != worst || ties_left-- > 0))
        report(place++, index + j);
    const int all = __shfl_sync(ALL_LANES, through, 31);
    better += all & 0xffff, tied += all >> 16;
  });
  __syncthreads();
}

KERNEL(THREADS, 2)
top(const u32* all_scores, const u32* all_peaks, const int* count, const int* positions,
    int* all_picks, int first_token, int pitch, int ratio, int most) {
  DYNAMIC_SHARED(shared);
  int* best_peaks = (int*)((uint4*)shared + HELD * THREADS);
  pdl_release();
  const int token = first_token + blockIdx.x;
  if (token >= load_fresh(count)) return blockIdx.x ? void() : pdl_wait();
  const int visible = (load_fresh(positions + token) + 1) / ratio;
  int* picks = all_picks + (size_t)token * most;
  pdl_wait();
  if (visible <= most) {
    for (int i = threadIdx.x; i < most; i += THREADS) picks[i] = i < visible ? i : -1;
    return;
  }

  const u32* scores = all_scores + (size_t)blockIdx.x * pitch;
  const u32* peaks = all_peaks + (size_t)blockIdx.x * pitch / PEAK;
  enum { PEAKS, UNDER_PEAKS, ALL };
#pragma unroll 1
  for (int among = visible > MANY * most ? PEAKS : ALL;; among++) {
    const u32* keys = among == PEAKS ? peaks : scores;
    int* list = among == PEAKS ? best_peaks : picks;
    auto place_of = [&](u32 index) {
      return among == UNDER_PEAKS ? best_peaks[index / PEAK] * PEAK + index % PEAK : index;
    };
    const int size = among == PEAKS ? divide_up(visible, PEAK)
                     : among == ALL ? visible
                                    : most * PEAK;
    select(
        divide_up(size, 4), most, (uint4*)shared,
        [&](int chunk) { return load_fresh((const uint4*)(keys + place_of(4 * chunk))); },
        [&](int place, int index) { list[place] = place_of(index); });
    if (among != PEAKS) return;
  }
}
