// Radix top-k. It lists a token's `top_k` best entries in order of position, and a tie goes to the
// earlier entry. A "key" here is a score's sort key. Keys come in chunks of four, where 0 is
// padding.
//
// One block selects among up to CAPACITY keys, which it holds in registers. With more keys, several
// blocks each filter a slice of them, by a bound that somewhat more than `top_k` are likely to
// reach. The last block to finish selects among those *candidates*. If they turn out too few or too
// many, it selects among all the keys instead, which is slow.
//
// One SM runs most of this, so its time goes with the number of instructions that each warp takes.
#include "scores.cuh"

constexpr int THREADS = 512, HELD = 4,
              CAPACITY = 4 * HELD * THREADS;  // HELD counts a thread's chunks
constexpr int WARPS = THREADS / 32, BINS = 4 * THREADS;

template <typename Run>
DEVICE void visit_chunk(uint4 keys, uint4 entries, Run run) {
  run(keys.x, entries.x), run(keys.y, entries.y), run(keys.z, entries.z), run(keys.w, entries.w);
}

DEVICE uint4 entries_of(u32 chunk) {
  return make_uint4(4 * chunk, 4 * chunk + 1, 4 * chunk + 2, 4 * chunk + 3);
}

// Keys in registers. Each thread has a range of adjacent chunks.
struct HeldKeys {
  uint4 keys[HELD], entries[HELD];
  int stretch;

  DEVICE void load(const u32* from, int chunks) {
    stretch = divide_up(chunks, THREADS);
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const int chunk = threadIdx.x * stretch + i;
      keys[i] = i < stretch && chunk < chunks ? load_fresh((const uint4*)from + chunk) : uint4{};
      entries[i] = entries_of(chunk);
    }
  }

  template <typename Run>
  DEVICE void visit(Run run) const {
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      if (i >= stretch) break;
      visit_chunk(keys[i], entries[i], run);
    }
  }
};

// The same for any number of keys, which stay in memory.
struct StoredKeys {
  const u32* keys;
  int chunks;

  template <typename Run>
  DEVICE void visit(Run run) const {
    const int stretch = divide_up(chunks, THREADS), first = threadIdx.x * stretch;
#pragma unroll 1
    for (int chunk = first; chunk < min(first + stretch, chunks); chunk++)
      visit_chunk(load_fresh((const uint4*)keys + chunk), entries_of(chunk), run);
  }
};

// The range of keys in which the threshold lies.
struct Cut {
  u32 low, span;
  int wanted, tied;  // how many of the keys in the range are kept, and how many there are
};

struct __align__(16) Histogram {
  int bins[BINS + 1];  // zero between uses; the last takes what is out of range, to save a branch
  int by_warp[WARPS], found[3];

  // Narrows the range to one bin of 2^shift keys. The top bin also takes all that is above it.
  template <typename Keys>
  DEVICE void narrow(Cut& cut, int shift, const Keys& keys) {
    const int lane = threadIdx.x % 32, warp = warp_index();
    keys.visit([&](u32 key, int) {
      const u32 above = key - cut.low;
      atomicAdd(bins + (above <= cut.span ? min(above >> shift, BINS - 1u) : BINS), 1);
    });
    __syncthreads();
    uint4& own_bins = ((uint4*)bins)[THREADS - 1 - threadIdx.x];
    const uint4 four = own_bins;
    own_bins = {};
    const int own = four.x + four.y + four.z + four.w, of_warp = __reduce_add_sync(ALL_LANES, own);
    by_warp[warp] = of_warp;
    __syncthreads();
    int left = cut.wanted - __reduce_add_sync(ALL_LANES, lane < warp ? by_warp[lane] : 0);
    if (left > 0 && left <= of_warp) {
      const int sizes[4] = {(int)four.w, (int)four.z, (int)four.y, (int)four.x};
      left -= lanes_prefix_sum(own) - own;
#pragma unroll
      for (int i = 0; i < 4; left -= sizes[i++])
        if (left > 0 && left <= sizes[i])
          found[0] = BINS - 1 - 4 * threadIdx.x - i, found[1] = left, found[2] = sizes[i];
    }
    __syncthreads();
    const u32 skipped = (u32)found[0] << shift, rest = cut.span - skipped;
    const u32 span = found[0] == BINS - 1 ? rest : min(rest, (1u << shift) - 1);
    cut = {cut.low + skipped, span, found[1], found[2]};
  }
};

// Lists the best keys in shared memory. At least `top_k` keys reach `bound`, and the first
// histogram starts there.
template <typename Keys>
DEVICE void list_best(const Keys& keys, int top_k, u32 bound, Histogram& histogram, int* picks) {
  Cut cut = {bound, ~bound, top_k, 0};
  // Above an estimated bound, the threshold is likely to be within a factor of 16.
  int shift = bound > 1 ? 14 : 21;
#pragma unroll 1
  do {
    histogram.narrow(cut, shift, keys);
    shift = max(21 - __clz(cut.span), 0);
  } while (cut.span && cut.wanted != cut.tied);

  int kept = 0, total = 0;
  keys.visit([&](u32 key, int) { kept += key >= cut.low; });
  if (cut.wanted == cut.tied) {
    picks += block_prefix_sum<THREADS>(kept, total);
    return keys.visit([&](u32 key, int entry) {
      if (key >= cut.low) *picks++ = entry;
    });
  }
  int own = 0, all = 0;
  keys.visit([&](u32 key, int) { own += key == cut.low; });
  int ties = max(cut.wanted - block_prefix_sum<THREADS>(own, all), 0);  // this thread may keep
  int slot = block_prefix_sum<THREADS>(kept + min(ties - own, 0), total);
  keys.visit([&](u32 key, int entry) {
    if (key > cut.low || (key == cut.low && ties-- > 0)) picks[slot++] = entry;
  });
}

// The `rank`-th largest of the lanes' values, or a smaller one if some are equal.
DEVICE u32 lanes_largest(u32 value, int rank) {
#pragma unroll 1
  for (int i = 1; i < rank; i++) value = value == __reduce_max_sync(ALL_LANES, value) ? 0 : value;
  return __reduce_max_sync(ALL_LANES, value);
}

// Estimates the bound. The samples are dealt to the warps in turn, so that each warp sees all parts
// of the context. The bound is the lower median, over the warps, of their `rank`-th best sample.
struct Samples {
  uint4 best = {};

  DEVICE void load(const u32* from, int count) {
#pragma unroll 1
    for (int chunk = threadIdx.x; chunk < count / 4; chunk += 2 * THREADS) {
      const uint4* own = (const uint4*)from + chunk;
      const uint4 a = load_fresh(own),
                  b = load_fresh(own + (chunk + THREADS < count / 4) * THREADS);
      best = make_uint4(max(best.x, max(a.x, b.x)), max(best.y, max(a.y, b.y)),
                        max(best.z, max(a.z, b.z)), max(best.w, max(a.w, b.w)));
    }
  }

  DEVICE u32 bound(int rank) const {
    __shared__ u32 dealt[4 * 32][WARPS + 1], by_warp[WARPS], median;
    const int lane = threadIdx.x % 32, warp = warp_index();
    u32* to = &dealt[4 * threadIdx.x / WARPS][4 * threadIdx.x % WARPS];
    to[0] = best.x, to[1] = best.y, to[2] = best.z, to[3] = best.w;
    __syncthreads();
    u32 own = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) own = max(own, dealt[32 * i + lane][warp]);
    by_warp[warp] = lanes_largest(own, rank);
    __syncthreads();
    if (warp == 0) {
      int reaching = 0;
      own = by_warp[lane % WARPS];
#pragma unroll
      for (int i = 0; i < WARPS; i++) reaching += by_warp[i] >= own;
      median = __reduce_max_sync(ALL_LANES, reaching > WARPS / 2 ? max(own, 1u) : 1);
    }
    __syncthreads();
    return median;
  }
};

// One slice's candidates, in order.
struct __align__(16) Candidates {
  u32 keys[CAPACITY], entries[CAPACITY];
  int count;
};

// Eight adjacent keys for each thread.
struct Pass {
  static constexpr int CHUNKS = 2 * THREADS;
  uint4 keys[2];

  DEVICE void load(const u32* from, int first, int end) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int chunk = first + 2 * threadIdx.x + i;
      keys[i] = chunk < end ? load_fresh((const uint4*)from + chunk) : uint4{};
    }
  }

  // Appends the keys that reach `bound`. `count` may outgrow the list.
  DEVICE void filter(Candidates& list, int& count, int first, u32 bound) const {
    auto visit = [&](auto run) {
#pragma unroll
      for (int i = 0; i < 2; i++)
        visit_chunk(keys[i], entries_of(first + 2 * threadIdx.x + i), run);
    };
    int own = 0;
    visit([&](u32 key, int) { own += key >= bound; });
    u32* to = list.keys + block_prefix_sum<THREADS>(own, count);
    if (count > CAPACITY || !own) return;
    visit([&](u32 key, int entry) {
      if (key >= bound) to[0] = key, to[CAPACITY] = entry, to++;
    });
  }
};

// Loads all slices' candidates, unless there are too few or too many. Lane i looks after slice i. A
// thread takes chunks of only one slice, so each slice may leave one thread partly idle.
DEVICE bool gather(HeldKeys& held, const Candidates* lists, int slices, int top_k) {
  const int lane = threadIdx.x % 32, count = lane < slices ? load_fresh(&lists[lane].count) : 0;
  const u32 all = __reduce_add_sync(ALL_LANES, count), chunks = (count + 3u) / 4;
  held.stretch = all / (4 * (THREADS - 32)) + 1;
  if (all < top_k || held.stretch > HELD) return false;
  const int threads =
      held.stretch == 3 ? (chunks + 2) / 3 : (chunks + held.stretch - 1) >> held.stretch / 2;
  const int start = lanes_prefix_sum(threads) - threads;
  int slice = 0;
#pragma unroll
  for (int step = 16; step; step /= 2)
    if (__shfl_sync(ALL_LANES, start, slice + step) <= threadIdx.x) slice += step;
  const int first = (threadIdx.x - __shfl_sync(ALL_LANES, start, slice)) * held.stretch;
  const int own = min((int)__shfl_sync(ALL_LANES, chunks, slice) - first, held.stretch);
  const uint4* from = (const uint4*)lists[slice].keys + first;
#pragma unroll
  for (int i = 0; i < HELD; i++) {
    held.keys[i] = {};
    if (i < own)
      held.keys[i] = load_fresh(from + i), held.entries[i] = load_fresh(from + i + CAPACITY / 4);
  }
  return true;
}

// `rank` sets the bound; see `Samples`. A token has up to `most_slices` blocks, at most 32.
KERNEL(THREADS, 2)
topk(Scores scores, Candidates* all_lists, const int* count, const int* positions, int* all_picks,
     Round round, int ratio, int top_k, int rank, int most_slices) {
  __shared__ Histogram histogram;
  DYNAMIC_SHARED(best);
  pdl_release();
  const int own = blockIdx.x / most_slices, slice = blockIdx.x % most_slices;
  if (scores.enlarged) pdl_wait(), round = load_record(scores.enlarged);
  if (own >= round.tokens) return;
  const int token = round.first_token + own, position = load_fresh(positions + token);
  if (token >= load_fresh(count)) return blockIdx.x ? void() : pdl_wait();
  const int visible = (position + 1) / ratio, chunks = divide_up(visible, 4);
  const bool filters = visible > CAPACITY && visible > top_k;
  const int share = filters ? divide_up(chunks, most_slices * Pass::CHUNKS) * Pass::CHUNKS : chunks;
  if (slice && slice * share >= chunks) return;
  const int slices = filters ? divide_up(chunks, share) : 1;
  const u32* keys = scores.all + own * round.pitch;
  int* picks = all_picks + (size_t)token * top_k;
  ((uint4*)histogram.bins)[threadIdx.x] = {};
  __syncthreads();
  pdl_wait();
  if (visible <= top_k) {
    for (int i = threadIdx.x; i < top_k; i += THREADS) picks[i] = i < visible ? i : -1;
    return;
  }

  HeldKeys held;
  u32 bound = 1;
  bool is_held = true;
  if (filters) {
    const int end = min(chunks, (slice + 1) * share);
    Pass next;
    next.load(keys, slice * share, end);
    Samples samples;
    samples.load(scores.samples + own * scores.sample_pitch, visible >> scores.shift);
    bound = samples.bound(rank);
    Candidates *lists = all_lists + own * most_slices, &list = lists[slice];
    int listed = 0;
#pragma unroll 1
    for (int first = slice * share; first < end; first += Pass::CHUNKS) {
      const Pass pass = next;
      next.load(keys, first + Pass::CHUNKS, end);
      pass.filter(list, listed, first, bound);
    }
    if (threadIdx.x < -listed % 4u && listed < CAPACITY) list.keys[listed + threadIdx.x] = 0;
    if (threadIdx.x == 0) list.count = listed;
    __syncthreads();
    if (slices > 1 && !arrive_last<THREADS>(scores.arrivals + own, 1, slices)) return;
    is_held = gather(held, lists, slices, top_k);
  } else {
    held.load(keys, chunks);
  }
  if (is_held)
    list_best(held, top_k, bound, histogram, (int*)best);
  else
    list_best(StoredKeys{keys, chunks}, top_k, 1, histogram, (int*)best);
  __syncthreads();
  const int whole = top_k % 4 ? 0 : top_k;  // otherwise a token's picks are not aligned
#pragma unroll 1
  for (int i = threadIdx.x; i < whole / 4; i += THREADS) ((uint4*)picks)[i] = ((uint4*)best)[i];
#pragma unroll 1
  for (int i = whole + threadIdx.x; i < top_k; i += THREADS) picks[i] = ((int*)best)[i];
}
