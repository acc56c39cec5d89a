// The four warps of prefill.cu that fill shared memory with queries, keys and values. Those are in
// bf16. With FP8_CACHE they are in fp16, to which one instruction widens a pair of e4m3.
//
// Two warps load keys and two load values. They widen an FP8 cache themselves, and the fence after
// that waits for all of a thread's loads. So a team cannot load ahead of its fence, and each hides
// the other's latency instead.
#pragma once
#include "prefill_work.cuh"
#include "ptx_tma.cuh"

constexpr int TEAM = LOADERS / 2;
// Whether the copy engine loads the full blocks, in boxes of a page's keys by 64 columns.
constexpr bool IN_BOXES = WGMMA && !FP8_CACHE;
constexpr int QUERY_BYTES = ROWS * HEAD_DIM * 2, STAGE_BYTES = KEYS * HEAD_DIM * 2;
// Hopper has room for one block's keys and values in FP8, before they are widened.
constexpr int SPARE_BYTES = WGMMA && FP8_CACHE ? STAGE_BYTES : 0;

struct Buffers {
  u8* stages;
  Ring ring;

  DEVICE u8* current() const { return stages + ring.stage * STAGE_BYTES; }
  DEVICE void release() { barrier_arrive(ring.empty(), threadIdx.x % 32 == 0), ring.advance(); }
};

// In a pass, each of COUNT threads copies one chunk of a stage that has STAGE_ROWS rows.
template <int COUNT, int STAGE_ROWS>
struct Passes {
  static constexpr int AT_ONCE = COUNT / CHUNKS, TOTAL = STAGE_ROWS / AT_ONCE;

  DEVICE static int row(int pass) { return pass * AT_ONCE + threadIdx.x % COUNT / CHUNKS; }
  DEVICE static int chunk() { return threadIdx.x % CHUNKS; }

  // In this form, the passes differ by constants from at most four addresses.
  DEVICE static uint4* target(u8* stage, int pass) {
    const int first = pass * AT_ONCE;
    return (uint4*)(stage + swizzled<STAGE_ROWS>(first % 8 + row(0), chunk()) + first / 8 * 1024);
  }
};

DEVICE u32 bf16_to_fp16(u32 pair) { return to_fp16x2(low_bf16(pair), high_bf16(pair)); }

// Converts eight e4m3 numbers to fp16.
DEVICE uint4 widen(u32 low, u32 high) {
  return make_uint4(e4m3x2_to_fp16x2(low), e4m3x2_to_fp16x2(low >> 16), e4m3x2_to_fp16x2(high),
                    e4m3x2_to_fp16x2(high >> 16));
}

DEVICE void load_queries(Buffers& to, const uint4* queries, const Unit unit) {
  using Pass = Passes<LOADERS, ROWS>;
  to.ring.wait_empty();
#pragma unroll 2
  for (int pass = 0; pass < Pass::TOTAL; pass++)
    copy_async_16(Pass::target(to.stages, pass),
                  queries + (size_t)unit.head_of(Pass::row(pass)) * CHUNKS + Pass::chunk());
  if constexpr (FP8_CACHE) {
    wait_for_copies();
#pragma unroll 4
    for (int pass = 0; pass < Pass::TOTAL; pass++) {
      uint4& v = *Pass::target(to.stages, pass);
      v = make_uint4(bf16_to_fp16(v.x), bf16_to_fp16(v.y), bf16_to_fp16(v.z), bf16_to_fp16(v.w));
    }
    fence_async(), barrier_arrive(to.ring.full());
  } else {
    barrier_arrive_after_copies(to.ring.full());
  }
  to.ring.advance();
}

// Where a block of keys is in the cache, which is a matrix with a row for each key of each head.
struct Place {
  static constexpr int RUN = KEYS < PAGE_TOKENS ? KEYS : PAGE_TOKENS;  // keys that share a page
  int pages[KEYS / RUN];

  DEVICE Place(const int* table, int first, int end) {
#pragma unroll
    for (int i = 0; i < KEYS / RUN; i++)
      pages[i] = table[min(first + i * RUN, end - 1) / PAGE_TOKENS];
  }

  // The row of the key at `offset` in the block, which starts at the position `first`.
  DEVICE u32 row(int kv_head, int first, int offset) const {
    const u32 page = offset < RUN ? pages[0] : pages[KEYS / RUN - 1];
    return (page * KV_HEADS + kv_head) * PAGE_TOKENS + (u32)(first + offset) % PAGE_TOKENS;
  }
};

// The keys or the values of a layer.
struct Pool {
  const Cached* chunks;
  const TensorMap* boxes;
  uint4* spare;  // half of SPARE_BYTES
};

// A team fills its next stage. `count` of the block's keys exist. What the cache holds after those
// may be NaN, so their rows get zeros or a copy of the last key.
DEVICE void load_stage(Buffers& to, const Pool& pool, const Place& place, int kv_head, int first,
                       int count) {
  using Pass = Passes<TEAM, KEYS>;
  constexpr int RUN_PASSES = Place::RUN / Pass::AT_ONCE;
  u32 thread = threadIdx.x % TEAM;
  pin(thread);  // otherwise the compiler keeps an address for each pass
  [[maybe_unused]] auto source = [&](int pass) {
    const size_t row = place.row(kv_head, first, pass / RUN_PASSES * Place::RUN);
    return pool.chunks + row * CHUNKS + thread + pass % RUN_PASSES * TEAM;
  };
  u8* stage = to.current();
#if FP8_CACHE && !WGMMA
  // The bytes wait in registers. The L1 cache has room for only so many loads in flight.
  constexpr int HELD = Pass::TOTAL < 16 ? Pass::TOTAL : 16;
#pragma unroll
  for (int base = 0; base < Pass::TOTAL; base += HELD) {
    uint2 held[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) held[i] = load_fresh(source(base + i));
    if (base == 0) to.ring.wait_empty();
#pragma unroll
    for (int i = 0; i < HELD; i++) *Pass::target(stage, base + i) = widen(held[i].x, held[i].y);
  }
#pragma unroll 1
  for (int pass = 0; pass < Pass::TOTAL && count < KEYS; pass++)
    if (Pass::row(pass) >= count) *Pass::target(stage, pass) = {};
  fence_async(), barrier_arrive(to.ring.full());
#elif FP8_CACHE
  // The bytes wait in `pool.spare`, where a thread reads only what it copied.
  // A thread takes two adjacent chunks in a pass. Eight threads span two rows, and so all banks.
  constexpr int PAIRS = CHUNKS / 2, AT_ONCE = TEAM / PAIRS, PASSES = KEYS / AT_ONCE,
                HELD = PASSES < 8 ? PASSES : 8;
  const int own_row = thread / (2 * PAIRS) * 2 + thread / 4 % 2;
  const int pair = thread / 8 % (PAIRS / 4) * 4 + thread % 4;
  auto target = [&](int pass, int half) {
    const int row = pass * AT_ONCE;
    return (uint4*)(stage + swizzled<KEYS>(row % 8 + own_row, 2 * pair + half) + row / 8 * 1024);
  };
  auto narrow = [&](int pass) { return pool.spare + pass * TEAM + thread; };
  u32 own = own_row * PAIRS + pair;
  pin(own);
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int key = pass * AT_ONCE;
    const size_t row = place.row(kv_head, first, key / Place::RUN * Place::RUN);
    copy_async_16(narrow(pass),
                  (const uint4*)pool.chunks + row * PAIRS + own + key % Place::RUN * PAIRS);
  }
  wait_for_copies();
#pragma unroll
  for (int base = 0; base < PASSES; base += HELD) {
    uint4 held[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) held[i] = *narrow(base + i);
    if (base == 0) to.ring.wait_empty();
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      *target(base + i, 0) = widen(held[i].x, held[i].y);
      *target(base + i, 1) = widen(held[i].z, held[i].w);
    }
  }
#pragma unroll 1
  for (int pass = 0; pass < PASSES && count < KEYS; pass++)
    if (pass * AT_ONCE + own_row >= count) *target(pass, 0) = {}, *target(pass, 1) = {};
  fence_async(), barrier_arrive(to.ring.full());
#else
  to.ring.wait_empty();
  if (count < KEYS) {
#pragma unroll 2
    for (int pass = 0; pass < Pass::TOTAL; pass++) {
      const size_t row = place.row(kv_head, first, min(Pass::row(pass), count - 1));
      copy_async_16(Pass::target(stage, pass), pool.chunks + row * CHUNKS + Pass::chunk());
    }
    barrier_arrive_after_copies(to.ring.full());
  } else if constexpr (IN_BOXES) {
    if (uniform(thread / 32) == 0 && elect_one()) {
      barrier_expect(to.ring.full(), STAGE_BYTES);
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk += 8)
#pragma unroll
        for (int key = 0; key < KEYS; key += Place::RUN)
          copy_box(stage + swizzled<KEYS>(key, chunk), pool.boxes, 4 * chunk,
                   place.row(kv_head, first, key), to.ring.full());
    } else {
      barrier_arrive(to.ring.full());
    }
  } else {
#pragma unroll
    for (int pass = 0; pass < Pass::TOTAL; pass++)
      copy_async_16(Pass::target(stage, pass), source(pass));
    barrier_arrive_after_copies(to.ring.full());
  }
#endif
  to.ring.advance();
}

// `table` is the request's row of the page table. Each block's pages are looked up a block ahead.
DEVICE void load_unit(const Unit& unit, Buffers& queries, Buffers& stages, const uint4* all_queries,
                      const Pool& pool, const int* table) {
  const int end = uniform(unit.end_key()), kv_head = uniform(unit.kv_head);
  int first = uniform(unit.first_key());
  Place next(table, first, end);
  for (; first < end; first += KEYS) {
    const Place place = next;
    next = Place(table, first + KEYS, end);
    load_stage(stages, pool, place, kv_head, first, end - first);
    if (first % SPLIT_KEYS == 0) load_queries(queries, all_queries, unit);
  }
}
