// A block per token lists its `most` best entries in order of position; a tie goes to the earlier.
//
// Among many entries it first picks the `most` best peaks in the same way. The best entries are
// under those, since each of them beats every entry under a peak that is left out.
#include "common.cuh"

constexpr int THREADS = 512, BINS = 4 * THREADS;
constexpr int HELD = 8;   // chunks of four keys that a thread has in shared memory; gpu.py
constexpr int PEAK = 8;   // entries under each
constexpr int MANY = 10;  // times `most`

// Up to three histograms, of 11, 11 and 10 bits, find the worst key that is kept. Each thread has
// a stretch of adjacent chunks, and reports what it keeps after the threads before it.
template <typename Load, typename Report>
DEVICE void select(int chunks, int most, uint4* held, Load load, Report report) {
  __shared__ uint4 bins[THREADS];
  __shared__ int found[3];
  const int stretch = divide_up(chunks, THREADS), first = threadIdx.x * stretch;
  const int own = min(stretch, chunks - first);
  uint4 loaded[HELD];
#pragma unroll
  for (int i = 0; i < HELD; i++)
    if (i < own) loaded[i] = load(first + i);
  bins[threadIdx.x] = {};
  __syncthreads();
#pragma unroll
  for (int i = 0; i < HELD; i++)
    if (i < own) held[i * THREADS + threadIdx.x] = loaded[i];
  auto visit = [&](auto run) {
#pragma unroll 2
    for (int i = 0; i < own; i++) {
      const uint4 v = i < HELD ? held[i * THREADS + threadIdx.x] : load(first + i);
      const int index = 4 * (first + i);
      run(v.x, index), run(v.y, index + 1), run(v.z, index + 2), run(v.w, index + 3);
    }
  };

  u32 worst = 0, known = 0;  // the bits found so far, and their mask
  int wanted = most;         // among the keys that have those bits
  for (int round = 0; round < 3; round++) {
    const int shift = max(21 - 11 * round, 0);
    const u32 mask = ~known >> shift;
    visit([&](u32 key, int) {
      if ((key & known) == worst) atomicAdd((int*)bins + (key >> shift & mask), 1);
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

  int better = 0, tied = 0, total = 0;
  visit([&](u32 key, int) { better += (key & known) > worst, tied += (key & known) == worst; });
  better = sum_before<THREADS>(better, total), total = 0;
  tied = sum_before<THREADS>(tied, total);
  int place = better + min(tied, wanted);
  visit([&](u32 key, int index) {
    const bool ties = (key & known) == worst;
    if ((key & known) > worst || (ties && tied < wanted)) report(place++, index);
    tied += ties;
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
