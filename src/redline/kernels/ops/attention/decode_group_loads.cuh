// The items of decode_group.cu, and its four warps that fill the ring with keys and values.
//
// A stage holds a whole page in the layout of `swizzled`, with its keys in the order of `key_in`.
// It is in bf16, or with FP8_CACHE in fp16. Keys and values take turns in the ring.
#pragma once
#include "decode_math.cuh"
#include "ptx_tma.cuh"
#include "ring.cuh"

constexpr int STAGE_BYTES = PAGE_TOKENS * HEAD_DIM * 2;

// The row of a stage that holds a key. The order is a transpose, and so its own inverse.
DEVICE int stage_row(int key) { return key_in(key / 8, key % 8); }

// One KV head's part of a work entry. Lane i has the entry's token i % TOKENS.
struct Item {
  TokenPart part;
  int row, cached_before;

  // The keys that any of COUNT tokens needs, from the token `first` on.
  struct Keys {
    int begin, end;
    int seen_by_all;  // the last one that each of those tokens may see
  };
  template <int COUNT>
  DEVICE Keys keys_of(int first) const {
    const bool counts = threadIdx.x % TOKENS - first < COUNT && part.has_keys();
    return {(int)__reduce_min_sync(ALL_LANES, (u32)(counts ? part.begin : NO_END)),
            (int)__reduce_max_sync(ALL_LANES, (u32)(counts ? part.end : 0)),
            (int)__reduce_min_sync(ALL_LANES, (u32)(counts ? part.last : NO_END))};
  }

  DEVICE TokenPart part_of(int token) const {
    TokenPart own;
#pragma unroll
    for (int i = 0; i < sizeof(own) / 4; i++)
      ((int*)&own)[i] = __shfl_sync(ALL_LANES, ((const int*)&part)[i], token);
    return own;
  }
};

// Calls `run` for each of this block's items that has keys. It loads each entry one item early.
template <typename Run>
DEVICE void for_each_group_item(const DecodeWork* list, const int* count, Run run) {
  int header;
  DecodeToken token;
  auto load = [&](int index) {
    const DecodeWork& work = list[index / KV_HEADS];
    header = load_fresh(&work.row + threadIdx.x % 4);
    token = load_record(work.tokens + threadIdx.x % TOKENS);
  };
  load(blockIdx.x);  // the list has at least one entry per block, whatever the count
  const int items = load_fresh(count) * KV_HEADS;
#pragma unroll 1
  for (int index = blockIdx.x, round = 1; index < items; round++) {
    auto word = [&](int i) { return __shfl_sync(ALL_LANES, header, i); };
    const Item item = {TokenPart::of(token, word(1), word(2), index % KV_HEADS), word(0), word(3)};
    index = item_in_round(round);
    if (index < items) load(index);
    const Item::Keys keys = item.keys_of<TOKENS>(0);
    if (keys.begin < keys.end) run(item, keys);
  }
}

// Calls `run` with the index and the id of each page of `keys`, once that page may be read.
template <typename Run>
DEVICE void for_each_page(const Item& item, Item::Keys keys, const int* pages, Run run) {
  const int last = (keys.end - 1) / PAGE_TOKENS;
#pragma unroll 1
  for (int page = keys.begin / PAGE_TOKENS, next = pages[page]; page <= last; page++) {
    const int id = next;
    next = pages[min(page + 1, last)];
    if ((page + 1) * PAGE_TOKENS > item.cached_before) pdl_wait();
    run(page, id);
  }
}

#if FP8_CACHE
// Two warps widen the keys, and two the values. A team holds a page in its registers, so it cannot
// load further ahead. It has the next pages prefetched into L2 instead.
constexpr int FILLERS = 64, PREFETCHED_PAGES = 3;
static_assert(STAGES % 2 == 0, "a team must see every phase of its stages' barriers");

// Each 16 dimensions make two chunks, in the order in which decode.cu's operands have them.
DEVICE void widen_page(u8* stage, Ring& ring, const uint4* page, bool is_value) {
  // Eight adjacent threads take four pieces of two keys whose rows are adjacent, and so all banks.
  constexpr int PIECES = HEAD_DIM / 16, AT_ONCE = FILLERS / PIECES, PASSES = PAGE_TOKENS / AT_ONCE;
  u32 thread = threadIdx.x % FILLERS;
  pin(thread);  // otherwise the compiler keeps an address for each pass
  const int own_row = thread / (2 * PIECES) * 2 + thread / 4 % 2;
  const int piece = thread / 8 % (PIECES / 4) * 4 + thread % 4;
  const uint4* mine = page + stage_row(own_row) * PIECES + piece;
  uint4 held[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++)
    held[pass] = load_fresh(mine + stage_row(pass * AT_ONCE) * PIECES);
  const u32 order = is_value ? 0x3120 : 0x3210;
  ring.wait_empty();
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const u32 words[4] = {held[pass].x, held[pass].y, held[pass].z, held[pass].w};
    u32 halves[2][4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      e4m3x4_to_fp16x2(halves[0][i], halves[1][i], __byte_perm(words[i], 0, order));
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = pass * AT_ONCE;
      const int at = swizzled<PAGE_TOKENS>(row % 8 + own_row, 2 * piece + half) + row / 8 * 1024;
      const u32* v = halves[half];
      *(uint4*)(stage + at) = make_uint4(v[0], v[1], v[2], v[3]);
    }
  }
  fence_async(), barrier_arrive(ring.full());
}

typedef const Cached* Pool;

struct Loader {
  u8* stages;
  Ring ring;
  Pool pool;
  bool is_value, prefetches;

  DEVICE Loader(u8* stages, Ring all, Pool keys, Pool values, int warp)
      : stages(stages), ring(all), is_value(warp >= 2), prefetches(warp % 2 == 0) {
    pool = is_value ? values : keys;
    if (is_value) ring.advance();
  }

  // `pages` is the item's row of the page table.
  DEVICE void load(const Item& item, Item::Keys keys, const int* pages) {
    auto address = [&](int id) { return pool + cache_index(id, item.part.kv_head, 0); };
    int prefetched = keys.begin / PAGE_TOKENS + 1;
    for_each_page(item, keys, pages, [&](int page, int id) {
      const int reach = min(page + PREFETCHED_PAGES, (keys.end - 1) / PAGE_TOKENS);
#pragma unroll 1
      for (; prefetches && prefetched <= reach; prefetched++) {
        const Cached* ahead = address(pages[prefetched]);
        if (elect_one()) prefetch_l2(ahead, PAGE_TOKENS * CHUNKS * sizeof(Cached));
      }
      widen_page(stages + ring.stage * STAGE_BYTES, ring, (const uint4*)address(id), is_value);
      ring.advance(), ring.advance();
    });
  }
};
#else
// One thread has the copy engine fill the stages, in boxes of a page's keys by 64 dimensions.
constexpr int FILLERS = 1;
typedef TensorMap Pool;

struct Loader {
  u8* stages;
  Ring ring;
  const Pool &keys, &values;

  DEVICE Loader(u8* stages, Ring ring, const Pool& keys, const Pool& values, int)
      : stages(stages), ring(ring), keys(keys), values(values) {}

  DEVICE void fill(const Pool& pool, int row) {
    ring.wait_empty();
    if (elect_one()) {
      barrier_expect(ring.full(), STAGE_BYTES);
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk += 8)
        copy_transposed_box(stages + ring.stage * STAGE_BYTES + swizzled<PAGE_TOKENS>(0, chunk),
                            &pool, 4 * chunk, row, ring.full(), streaming_policy());
    }
    ring.advance();
  }

  DEVICE void load(const Item& item, Item::Keys needed, const int* pages) {
    for_each_page(item, needed, pages, [&](int, int id) {
      const int row = cache_index(id, item.part.kv_head, 0) / CHUNKS;
      fill(keys, row), fill(values, row);
    });
  }
};
#endif
