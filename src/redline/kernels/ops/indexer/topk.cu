// Radix top-k, with one block per token. It lists the `top_k` best entries in order of position,
// and a tie goes to the earlier entry. A "key" here is a score's sort key.
//
// Among many entries, it first selects the `top_k` best peaks in the same way (a peak is the best
// of eight entries). The best entries are all under those peaks, since each of those peaks beats
// every entry under a peak that was left out.
//
// Selection costs ten times as much per key as filtering by a threshold. So where a bound is known
// that at least `top_k` keys reach, the other keys are filtered out first.
#include "common.cuh"

constexpr int THREADS = 512, BINS = 4 * THREADS;
constexpr int PEAK = 8;   // entries under one peak, as in gpu.py
constexpr int MANY = 10;  // peaks are used above MANY * top_k entries

// Calls `run` for every key. Keys come in chunks of four, where 0 is padding. Each thread takes a
// range of adjacent chunks.
template <typename Load, typename Run>
DEVICE void visit(int chunks, Load load, Run run) {
  const int stretch = divide_up(chunks, THREADS), first = threadIdx.x * stretch;
#pragma unroll 1
  for (int chunk = first; chunk < min(first + stretch, chunks); chunk++) {
    const uint4 v = load(chunk);
    run(v.x, 4 * chunk), run(v.y, 4 * chunk + 1), run(v.z, 4 * chunk + 2), run(v.w, 4 * chunk + 3);
  }
}

struct Cut {
  u32 worst, known;  // the leading bits of the worst key that is kept, and their mask
  int wanted;        // how many of the keys with exactly those bits are kept
};

// Finds the threshold of the `top_k` best keys by up to three histograms, of 11, 11 and 10 bits.
template <typename Load>
DEVICE Cut find_cut(int chunks, int top_k, int rounds, uint4* bins, Load load) {
  __shared__ int found[3];
  Cut cut = {0, 0, top_k};
#pragma unroll 1
  for (int round = 0; round < rounds; round++) {
    const int shift = max(21 - 11 * round, 0);
    const u32 mask = ~cut.known >> shift;
    visit(chunks, load, [&](u32 key, int) {
      if ((key & cut.known) == cut.worst) atomicAdd((int*)bins + (key >> shift & mask), 1);
    });
    __syncthreads();
    const uint4 four = bins[THREADS - 1 - threadIdx.x];
    bins[THREADS - 1 - threadIdx.x] = {};
    const int sizes[4] = {(int)four.w, (int)four.z, (int)four.y, (int)four.x};
    int total = 0,
        left = cut.wanted - block_prefix_sum<THREADS>(four.x + four.y + four.z + four.w, total);
#pragma unroll
    for (int i = 0; i < 4; left -= sizes[i++])
      if (left > 0 && left <= sizes[i])
        found[0] = BINS - 1 - 4 * threadIdx.x - i, found[1] = left, found[2] = sizes[i];
    __syncthreads();
    cut = {cut.worst | (u32)found[0] << shift, cut.known | mask << shift, found[1]};
    if (cut.wanted == found[2]) break;
  }
  return cut;
}

template <typename Load, typename Report>
DEVICE void report_kept(int chunks, const Cut& cut, Load load, Report report) {
  int better = 0, tied = 0, total = 0;
  visit(chunks, load, [&](u32 key, int) {
    better += (key & cut.known) > cut.worst, tied += (key & cut.known) == cut.worst;
  });
  better = block_prefix_sum<THREADS>(better, total), total = 0;
  tied = block_prefix_sum<THREADS>(tied, total);
  int slot = better + min(tied, cut.wanted);
  visit(chunks, load, [&](u32 key, int index) {
    const bool ties = (key & cut.known) == cut.worst;
    if (ties ? tied < cut.wanted : key > cut.worst) report(slot++, index);
    tied += ties;
  });
}

// Assigns the chunks to `buckets` in turn, and keeps each bucket's element-wise maximum. The
// `top_k`-th best of those maxima is a lower bound for the threshold.
template <typename Load>
DEVICE void bucket_maxima(uint4* tops, int buckets, int chunks, Load load) {
  for (int bucket = threadIdx.x; bucket < buckets; bucket += THREADS) {
    uint4 best = {};
    for (int first = bucket; first < chunks; first += 4 * buckets) {
      uint4 v[4];
#pragma unroll
      for (int i = 0; i < 4; i++) v[i] = load(first + i * buckets);
#pragma unroll
      for (int i = 0; i < 4; i++)
        best = {max(best.x, v[i].x), max(best.y, v[i].y), max(best.z, v[i].z), max(best.w, v[i].w)};
    }
    tops[bucket] = best;
  }
  __syncthreads();
}

// Lists, in order, the keys that reach `bound`, and returns their count. It stops early once the
// count exceeds `capacity`.
template <typename Load>
DEVICE int filter_keys(u32* kept, int* indices, int capacity, int chunks, u32 bound, Load load) {
  int count = 0;
#pragma unroll 1
  for (int base = 0; base < chunks; base += 4 * THREADS) {
    // A thread has two runs of eight keys, which are counted in the halves of one number.
    const int first = base + 2 * threadIdx.x;
    __align__(16) u32 keys[16];
    int mine = 0, all = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) ((uint4*)keys)[i] = load(first + i / 2 * 2 * THREADS + i % 2);
#pragma unroll
    for (int i = 0; i < 16; i++)
      if (keys[i] >= bound) mine += 1 << i / 8 * 16;
    const int before = block_prefix_sum<THREADS>(mine, all), middle = count + (all & 0xffff);
    int slots[2] = {count + (before & 0xffff), middle + (before >> 16)};
    count = middle + (all >> 16);
    if (count > capacity) return count;
#pragma unroll
    for (int i = 0; i < 16; i++)
      if (keys[i] >= bound) {
        const int slot = slots[i / 8]++;
        kept[slot] = keys[i], indices[slot] = 4 * first + i / 8 * 8 * THREADS + i % 8;
      }
  }
  if (threadIdx.x < -count % 4u) kept[count + threadIdx.x] = 0;
  return count;
}

KERNEL(THREADS, 2)
topk(const u32* all_scores, const u32* all_peaks, const int* count, const int* positions,
     int* all_picks, int first_token, int pitch, int ratio, int top_k, int capacity) {
  __shared__ uint4 bins[THREADS];  // zero between histograms
  DYNAMIC_SHARED(shared);
  uint4* held = (uint4*)shared;  // holds `capacity` keys
  int *indices = (int*)shared + capacity, *best_peaks = indices + capacity;
  pdl_release();
  const int token = first_token + blockIdx.x;
  if (token >= load_fresh(count)) return blockIdx.x ? void() : pdl_wait();
  const int visible = (load_fresh(positions + token) + 1) / ratio;
  int* picks = all_picks + (size_t)token * top_k;
  bins[threadIdx.x] = {};
  pdl_wait();
  if (visible <= top_k) {
    for (int i = threadIdx.x; i < top_k; i += THREADS) picks[i] = i < visible ? i : -1;
    return;
  }

  const u32* scores = all_scores + (size_t)blockIdx.x * pitch;
  const u32* peaks = all_peaks + (size_t)blockIdx.x * pitch / PEAK;
  enum { PEAKS, UNDER_PEAKS, ALL };
  u32 bound = 0;
#pragma unroll 1
  for (int among = visible > MANY * top_k ? PEAKS : ALL;; among++) {
    auto entry_of = [&](u32 index) {
      return among == UNDER_PEAKS ? best_peaks[index / PEAK] * PEAK + index % PEAK : index;
    };
    const int size = among == PEAKS ? divide_up(visible, PEAK)
                     : among == ALL ? visible
                                    : top_k * PEAK;
    const int chunks = divide_up(size, 4), buckets = divide_up(top_k, 2);
    auto load = [&](int chunk) {
      const u32* keys = among == PEAKS ? peaks : scores;
      return chunk < chunks ? load_fresh((const uint4*)(keys + entry_of(4 * chunk))) : uint4{};
    };

    if (!bound && size > capacity && 4 * buckets <= capacity) {
      bucket_maxima(held, buckets, chunks, load);
      bound = find_cut(buckets, top_k, 2, bins, [&](int bucket) { return held[bucket]; }).worst;
    }
    const int listed =
        bound ? filter_keys((u32*)held, indices, capacity, chunks, bound, load) : size;
    const bool fits = listed <= capacity, filtered = fits && bound;
    if (fits && !bound) {
      for (int first = threadIdx.x; first < chunks; first += 2 * THREADS) {
        const uint4 a = load(first), b = load(first + THREADS);
        held[first] = a;
        if (first + THREADS < chunks) held[first + THREADS] = b;
      }
    }
    __syncthreads();

    const int left = fits ? divide_up(listed, 4) : chunks;
    auto candidate = [&](int chunk) { return fits ? held[chunk] : load(chunk); };
    const Cut cut = find_cut(left, top_k, 3, bins, candidate);
    int* list = among == PEAKS ? best_peaks : picks;
    report_kept(left, cut, candidate, [&](int slot, int index) {
      list[slot] = entry_of(filtered ? indices[index] : index);
    });
    if (among != PEAKS) return;
    bound = cut.worst;
    __syncthreads();
  }
}
