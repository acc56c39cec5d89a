// Radix top-k. It lists a token's `top_k` best entries in order of position, and a tie goes to the
// earlier entry. A "key" here is a score's sort key. Keys come in chunks of four, where 0 is
// padding.
//
// One block selects among up to CAPACITY keys, which it holds in registers. With more keys, several
// blocks each filter a slice of them, by a bound that somewhat more than `top_k` are likely to
// reach. The last block to finish selects among those *candidates*. If they turn out too few or too
// many, it selects among all the keys instead, which is slow.
#include "scores.cuh"

constexpr int THREADS = 512, HELD = 4,
              CAPACITY = 4 * HELD * THREADS;  // HELD counts a thread's chunks
constexpr int BINS = 2048, OWN_BINS = BINS / THREADS;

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

  // Whole warps call `load(chunk, real, keys, entries)`.
  template <typename Load>
  DEVICE void fill(int chunks, Load load) {
    stretch = divide_up(chunks, THREADS);
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const int chunk = threadIdx.x * stretch + i;
      keys[i] = entries[i] = {};
      if (i < stretch) load(chunk, chunk < chunks, keys[i], entries[i]);
    }
  }

  DEVICE void fill_from(const u32* from, int chunks) {
    fill(chunks, [&](int chunk, bool real, uint4& keys, uint4& entries) {
      if (real) keys = load_fresh((const uint4*)from + chunk);
      entries = entries_of(chunk);
    });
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

struct Cut {
  u32 worst, known;  // the leading bits of the worst key that is kept, and their mask
  int wanted, tied;  // how many keys with exactly those bits are kept, and how many there are
};

// Finds the threshold of the `top_k` best keys by up to three histograms, of 11, 11 and 10 bits.
// `bins` is zero before and after.
template <typename Keys>
DEVICE Cut find_cut(const Keys& keys, int top_k, int rounds, int* bins) {
  __shared__ int found[3];
  Cut cut = {0, 0, top_k, 0};
#pragma unroll 1
  for (int round = 0; round < rounds && cut.wanted != cut.tied; round++) {
    const int shift = max(21 - 11 * round, 0), first = BINS - OWN_BINS * (threadIdx.x + 1);
    const u32 mask = ~cut.known >> shift;
    keys.visit([&](u32 key, int) {
      if ((key & cut.known) == cut.worst) atomicAdd(bins + (key >> shift & mask), 1);
    });
    __syncthreads();
    int sizes[OWN_BINS], own = 0, total = 0;
#pragma unroll
    for (int i = 0; i < OWN_BINS; i++) own += sizes[i] = bins[first + i];
#pragma unroll
    for (int i = 0; i < OWN_BINS; i++) bins[first + i] = 0;
    int left = cut.wanted - block_prefix_sum<THREADS>(own, total);
    if (left > 0 && left <= own) {
#pragma unroll
      for (int i = OWN_BINS - 1; i >= 0; left -= sizes[i--])
        if (left > 0 && left <= sizes[i])
          found[0] = first + i, found[1] = left, found[2] = sizes[i];
    }
    __syncthreads();
    cut = {cut.worst | (u32)found[0] << shift, cut.known | mask << shift, found[1], found[2]};
  }
  return cut;
}

template <typename Keys>
DEVICE void list_best(const Keys& keys, int top_k, int* bins, int* picks) {
  const Cut cut = find_cut(keys, top_k, 3, bins);
  int ties = top_k;  // how many more keys that equal the threshold this thread may keep
  int kept = 0, total = 0;
  if (cut.wanted != cut.tied) {  // all 32 bits are known
    int own = 0, all = 0;
    keys.visit([&](u32 key, int) { own += key == cut.worst; });
    ties = max(cut.wanted - block_prefix_sum<THREADS>(own, all), 0);
    kept = min(ties - own, 0);
  }
  keys.visit([&](u32 key, int) { kept += key >= cut.worst; });
  int* pick = picks + block_prefix_sum<THREADS>(kept, total);
  keys.visit([&](u32 key, int entry) {
    ties -= key == cut.worst;
    if (key > cut.worst || (key == cut.worst && ties >= 0)) *pick++ = entry;
  });
}

// One slice's candidates, in order.
struct Candidates {
  u32 keys[CAPACITY], entries[CAPACITY];
  int count, unused[3];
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
    int slot = block_prefix_sum<THREADS>(own, count);
    if (count > CAPACITY) return;
    visit([&](u32 key, int entry) {
      if (key >= bound) list.keys[slot] = key, list.entries[slot++] = entry;
    });
  }
};

// Loads all slices' candidates, unless there are too few or too many. Lane i looks after slice i.
DEVICE bool gather(HeldKeys& held, const Candidates* lists, int slices, int top_k) {
  const int lane = threadIdx.x % 32, count = lane < slices ? load_fresh(&lists[lane].count) : 0;
  const int end = lanes_prefix_sum(divide_up(count, 4)), start = end - divide_up(count, 4);
  const int chunks = __shfl_sync(ALL_LANES, end, 31);
  if (__reduce_add_sync(ALL_LANES, count) < top_k || 4 * chunks > CAPACITY) return false;
  held.fill(chunks, [&](int chunk, bool real, uint4& keys, uint4& entries) {
    int slice = 0;
#pragma unroll
    for (int step = 16; step; step /= 2)
      if (__shfl_sync(ALL_LANES, start, slice + step) <= chunk) slice += step;
    chunk -= __shfl_sync(ALL_LANES, start, slice);
    if (!real) return;
    keys = load_fresh((const uint4*)lists[slice].keys + chunk);
    entries = load_fresh((const uint4*)lists[slice].entries + chunk);
  });
  return true;
}

// The bound is the `rank`-th best sample. A token has up to `most_slices` blocks, at most 32.
KERNEL(THREADS, 2)
topk(Scores scores, Candidates* all_lists, const int* count, const int* positions, int* all_picks,
     int first_token, int ratio, int top_k, int rank, int most_slices) {
  __align__(16) __shared__ int bins[BINS];
  pdl_release();
  const int own = blockIdx.x / most_slices, slice = blockIdx.x % most_slices;
  const int token = first_token + own, position = load_fresh(positions + token);
  if (token >= load_fresh(count)) return blockIdx.x ? void() : pdl_wait();
  const int visible = (position + 1) / ratio, chunks = divide_up(visible, 4);
  const bool filters = visible > CAPACITY && visible > top_k;
  const int share = filters ? divide_up(chunks, most_slices * Pass::CHUNKS) * Pass::CHUNKS : chunks;
  if (slice && slice * share >= chunks) return;
  const int slices = filters ? divide_up(chunks, share) : 1;
  const u32* keys = scores.all + own * scores.pitch;
  int* picks = all_picks + (size_t)token * top_k;
  for (int i = threadIdx.x; i < BINS; i += THREADS) bins[i] = 0;
  __syncthreads();
  pdl_wait();
  if (visible <= top_k) {
    for (int i = threadIdx.x; i < top_k; i += THREADS) picks[i] = i < visible ? i : -1;
    return;
  }

  HeldKeys held;
  if (filters) {
    const int end = min(chunks, (slice + 1) * share), samples = (visible >> scores.shift) / 4;
    held.fill_from(scores.samples + own * scores.sample_pitch, samples);
    Pass next;
    next.load(keys, slice * share, end);
    const u32 bound = 4 * samples < rank ? 1 : max(find_cut(held, rank, 2, bins).worst, 1u);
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
    if (!gather(held, lists, slices, top_k))
      return list_best(StoredKeys{keys, chunks}, top_k, bins, picks);
  } else {
    held.fill_from(keys, chunks);
  }
  list_best(held, top_k, bins, picks);
}
