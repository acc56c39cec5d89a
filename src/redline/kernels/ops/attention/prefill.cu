// GQA prefill attention, in the style of FlashAttention-3. A work item is up to 128 query rows that
// share a KV head: a few adjacent tokens, each with all the query heads of that group. Four warps
// copy queries, keys and values into shared memory as bf16, and eight warps run the online softmax
// on 16 rows each.
//
// Keys are taken in blocks of KEYS at absolute positions, and a key that a row cannot see adds
// exactly nothing to it. So a row's bits do not depend on where its prompt was cut into chunks.
//
//   HEADS, KV_HEADS, HEAD_DIM, FP8_CACHE, GATED  see cache.cuh
//   KEYS   from 16 to 128; it sets the order of the sums, so it depends only on GPU and head size
//   WGMMA  whether to use Hopper's warp-group instruction
//   MASK_WORDS  if defined, a token sees only the blocks of four keys that have a bit in its mask,
//               which has this many words; see mask_picks.cu
#include "cache.cuh"
#include "ring.cuh"
#if WGMMA
#include "wgmma.cuh"
#endif

constexpr int WARPS = 8, ROWS = WARPS * 16, LOADERS = 128, THREADS = WARPS * 32 + LOADERS;
constexpr int GROUP = HEADS / KV_HEADS;
constexpr int QUERY_BYTES = ROWS * HEAD_DIM * 2, STAGE_BYTES = KEYS * HEAD_DIM * 2;

struct __align__(16) Work {
  int token, row, position, tokens;  // `token` and `position` belong to the item's first token

  // The index of a query row in [step's tokens * HEADS]. Unused rows repeat the last token.
  DEVICE u32 head_of(int query_row, int kv_head) const {
    return (token + min(query_row / GROUP, tokens - 1)) * HEADS + kv_head * GROUP +
           query_row % GROUP;
  }
};

struct Buffers {
  u8* stages;
  Ring ring;

  DEVICE u8* current() const { return stages + ring.stage * STAGE_BYTES; }
  DEVICE void release() { barrier_arrive(ring.empty(), threadIdx.x % 32 == 0), ring.advance(); }
};

constexpr int AT_ONCE = LOADERS / CHUNKS;  // rows that the loaders copy together

DEVICE void load_queries(Buffers& to, const u16* queries, const Work& work, int kv_head) {
  const int thread = threadIdx.x - WARPS * 32, chunk = thread % CHUNKS;
  to.ring.wait_empty();
#pragma unroll 4
  for (int row = thread / CHUNKS; row < ROWS; row += AT_ONCE)
    copy_async_16(to.stages + swizzled<ROWS>(row, chunk),
                  (const uint4*)queries + (size_t)work.head_of(row, kv_head) * CHUNKS + chunk);
  barrier_arrive_after_copies(to.ring.full());
  to.ring.advance();
}

// Keys past `end` repeat the last one, so that a page's stale contents are never read.
DEVICE void load_stage(Buffers& to, const Cached* cache, const int* pages, int kv_head, int first,
                       int end) {
  constexpr int RUN = KEYS < PAGE_TOKENS ? KEYS : PAGE_TOKENS, PASSES = RUN / AT_ONCE;
  const int thread = threadIdx.x - WARPS * 32, chunk = thread % CHUNKS;
  to.ring.wait_empty();
#pragma unroll 1
  for (int base = 0; base < KEYS; base += RUN) {
    const int start = min(first + base, end - 1), last = end - 1 - start;
    const Cached* from =
        cache + cache_index(pages[start / PAGE_TOKENS], kv_head, start % PAGE_TOKENS);
    u8* stage = to.current() + base * 128;
    [[maybe_unused]] Cached held[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int key = pass * AT_ONCE + thread / CHUNKS;
      const Cached* source = from + min(key, last) * CHUNKS + chunk;
      if constexpr (FP8_CACHE)
        held[pass] = load_fresh(source);
      else
        copy_async_16(stage + swizzled<KEYS>(key, chunk), source);
    }
#if FP8_CACHE
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      u32 v[4];
      from_cached(v, held[pass]);
      *(uint4*)(stage + swizzled<KEYS>(pass * AT_ONCE + thread / CHUNKS, chunk)) =
          make_uint4(v[0], v[1], v[2], v[3]);
    }
#endif
  }
  if constexpr (FP8_CACHE)
    fence_async(), barrier_arrive(to.ring.full());
  else
    barrier_arrive_after_copies(to.ring.full());
  to.ring.advance();
}

// start_scores and start_values only start their GEMMs. finish<N> returns once all but the last N
// of those have ended.
template <int PENDING>
DEVICE void finish() {
  if constexpr (WGMMA)
    wgmma_wait<PENDING>();
  else
    __syncwarp();
}

DEVICE void start_scores(float* s, const u8* queries, const u8* keys, int warp) {
#if WGMMA
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < HEAD_DIM / 16; k++)
    wgmma_shared<KEYS>(
        s, wgmma_descriptor<ROWS>(queries + warp / 4 * 64 * 128) + k / 4 * ROWS * 8 + k % 4 * 2,
        wgmma_descriptor<KEYS>(keys) + k / 4 * KEYS * 8 + k % 4 * 2, k > 0);
  wgmma_commit();
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < KEYS / 2; i++) s[i] = 0.f;
#pragma unroll
  for (int k = 0; k < HEAD_DIM / 16; k++) {
    u32 a[4], b[4];
    load_matrices(a, queries + swizzled<ROWS>(warp * 16 + lane % 16, 2 * k + lane / 16));
#pragma unroll
    for (int n = 0; n < KEYS / 8; n += 2) {
      load_matrices(b, keys + swizzled<KEYS>((n + lane / 16) * 8 + lane % 8, 2 * k + lane / 8 % 2));
      mma(s + 4 * n, a, b[0], b[1]), mma(s + 4 * n + 4, a, b[2], b[3]);
    }
  }
#endif
}

DEVICE void start_values(float* acc, const u32 (*weights)[4], const u8* values) {
#if WGMMA
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < KEYS / 16; k++)
    wgmma<HEAD_DIM, 1>(acc, weights[k], wgmma_descriptor<KEYS>(values) + k * 128);
  wgmma_commit();
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < KEYS / 16; k++)
#pragma unroll
    for (int n = 0; n < HEAD_DIM / 8; n += 2) {
      u32 b[4];
      load_matrices_transposed(b, values + swizzled<KEYS>(k * 16 + lane % 16, n + lane / 16));
      mma(acc + 4 * n, weights[k], b[0], b[1]), mma(acc + 4 * n + 4, weights[k], b[2], b[3]);
    }
#endif
}

#if MASK_WORDS
// The masks of this lane's two rows. Their bits for a block of keys are loaded before its GEMM.
struct Masks {
  const u32* words;
  u32 next[2], bits[2];  // `next` counts blocks of four keys, from the first token's first

  DEVICE void start(int r, int token) { next[r] = token * (MASK_WORDS * 32); }
  DEVICE void load() {
#pragma unroll
    for (int r = 0; r < 2; r++) bits[r] = load_fresh(words + next[r] / 32);
  }

  DEVICE void apply(float* s) {
    pin_all<KEYS / 2>(s);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const u32 own = bits[r] >> (next[r] % 32 + threadIdx.x % 4 / 2);
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++)
        if (!(own >> i / 2 * 2 & 1)) s[i / 2 * 4 + 2 * r + i % 2] = minus_infinity();
      next[r] += KEYS / 4;
    }
  }
};
#else
struct Masks {
  const u32* words;
  DEVICE void start(int, int) {}
  DEVICE void load() {}
  DEVICE void apply(float*) {}
};
#endif

// The online softmax of this lane's two rows: the largest score, the total weight, and the factor
// by which the last block rescaled the earlier sums.
struct Softmax {
  float top[2] = {-1e30f, -1e30f}, total[2] = {}, kept[2];

  // Turns scores into weights. `visible` is the last key of the block that each row may see.
  template <bool MASKED>
  DEVICE void weigh(float* s, const int* visible, float scale) {
    pin_all<KEYS / 2>(s);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float largest = minus_infinity(), sum = 0.f;
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        float& score = s[i / 2 * 4 + 2 * r + i % 2];
        if (MASKED && i / 2 * 8 + i % 2 > visible[r] - 2 * (int)(threadIdx.x % 4))
          score = minus_infinity();
        largest = fmaxf(largest, score);
      }
      const float new_top = fmaxf(top[r], lanes_max<1, 4>(largest) * scale);
#pragma unroll
      for (int i = 2 * r; i < KEYS / 2; i += 4) {
        s[i] = fast_exp2(fmaf(s[i], scale, -new_top));
        s[i + 1] = fast_exp2(fmaf(s[i + 1], scale, -new_top));
        sum += s[i] + s[i + 1];
      }
      kept[r] = fast_exp2(top[r] - new_top);
      top[r] = new_top, total[r] = fmaf(total[r], kept[r], sum);
    }
  }
};

// A 4 x 4 transpose within each four lanes: lane t gives words[j] to lane j, and gets words[t] from
// each.
DEVICE void transpose_fours(u32* words) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2)
#pragma unroll
    for (int j = 0; j < 4; j++) {
      if (j & bit) continue;
      const bool upper = threadIdx.x & bit;
      const u32 got = __shfl_xor_sync(ALL_LANES, upper ? words[j] : words[j | bit], bit);
      words[j] = upper ? got : words[j], words[j | bit] = upper ? words[j | bit] : got;
    }
}

template <bool VALUE>
struct Flag {
  static constexpr bool value = VALUE;
};

// Computes one item. The scores of a block of keys and the values of the block before are
// multiplied together. The two warp groups take turns to start their GEMMs, so that one group's
// softmax hides behind the other's GEMMs.
DEVICE void attend(const Work& work, int kv_head, Buffers& queries, Buffers& keys, Buffers& values,
                   const u16* qkv, u16* out, float scale, float value_scale, int warp,
                   Masks masks) {
  const int lane = threadIdx.x % 32, row = warp * 16 + lane / 4, end = work.position + work.tokens;
  int visible[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int offset = min((row + 8 * r) / GROUP, work.tokens - 1);
    visible[r] = work.position + offset, masks.start(r, work.token + offset);
  }
  float acc[HEAD_DIM / 2] = {}, s[KEYS / 2];
  u32 weights[KEYS / 16][4];
  Softmax softmax;

  auto take_block = [&](auto is_first, auto masked) {
    masks.load();
    keys.ring.wait_full();
    if constexpr (!is_first.value) values.ring.wait_full();
    if constexpr (WGMMA) wait_for_turn(warp / 4);
    start_scores(s, queries.stages, keys.current(), warp);
    if constexpr (!is_first.value) start_values(acc, weights, values.current());
    if constexpr (WGMMA) give_turn(1 - warp / 4);
    finish<!is_first.value>();
    keys.release();
    masks.apply(s);
    softmax.weigh<masked.value>(s, visible, scale);
    visible[0] -= KEYS, visible[1] -= KEYS;
    if constexpr (!is_first.value) {
      finish<0>();
      values.release();
      pin_all<HEAD_DIM / 2>(acc);
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 2; i++) acc[i] *= softmax.kept[i / 2 % 2];
    }
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) weights[i / 4][i % 4] = to_bf16x2(s[2 * i], s[2 * i + 1]);
    pin_all<HEAD_DIM / 2>(acc), pin_all<KEYS / 4>(weights[0]);
  };

  queries.ring.wait_full();
  take_block(Flag<true>(), Flag<true>());
  int first = KEYS;
  for (; first + KEYS - 1 <= work.position; first += KEYS) take_block(Flag<false>(), Flag<false>());
#pragma unroll 1
  for (; first < end; first += KEYS) take_block(Flag<false>(), Flag<true>());
  queries.release();
  values.ring.wait_full();
  start_values(acc, weights, values.current());
  finish<0>();
  values.release();
  pin_all<HEAD_DIM / 2>(acc);

#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float factor = value_scale * fast_reciprocal(lanes_sum<1, 4>(softmax.total[r]));
    const u32 head = work.head_of(row + 8 * r, kv_head);
    uint4 *to = (uint4*)out + (size_t)head * CHUNKS + lane % 4, gates[CHUNKS / 4];
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 4)
      gates[chunk / 4] = load_gate(qkv, head / HEADS, head % HEADS, chunk + lane % 4);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 4) {
      u32 words[4];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float* pair = acc + 4 * (chunk + j) + 2 * r;
        words[j] = to_bf16x2(pair[0] * factor, pair[1] * factor);
      }
      transpose_fours(words);
      if ((row + 8 * r) / GROUP < work.tokens)
        to[chunk] =
            apply_gate(make_uint4(words[0], words[1], words[2], words[3]), gates[chunk / 4]);
    }
  }
}

KERNEL(THREADS, 1)
prefill(const u16* all_queries, const u16* qkv, const Cached* all_keys, const Cached* all_values,
        const int* page_table, const Work* list, const int* count, u16* out, int pages_per_row,
        float scale, float value_scale, int stages, const u32* masks) {
  DYNAMIC_SHARED(shared);
  u64* barriers = (u64*)(shared + QUERY_BYTES + 2 * stages * STAGE_BYTES);
  Buffers queries = {shared, Ring(barriers, 1)};
  Buffers keys = {shared + QUERY_BYTES, Ring(barriers + 2, stages)};
  Buffers values = {keys.stages + stages * STAGE_BYTES, Ring(barriers + 2 + 2 * stages, stages)};
  Ring(barriers, 1 + 2 * stages).init(LOADERS, WARPS);
  const int entries = load_fresh(count), warp = warp_index();
  pdl_wait();
  pdl_release();
  if (warp >= WARPS) {
    if constexpr (WGMMA || IS_SM12) shrink_registers<56>();
    for_each_item<KV_HEADS>(list, entries, [&](const Work work, int kv_head) {
      const int* pages = page_table + (size_t)work.row * pages_per_row;
      const int end = work.position + work.tokens;
      for (int first = 0; first < end; first += KEYS) {
        load_stage(keys, all_keys, pages, kv_head, first, end);
        if (first == 0) load_queries(queries, all_queries, work, kv_head);
        load_stage(values, all_values, pages, kv_head, first, end);
      }
    });
  } else {
    if constexpr (WGMMA || IS_SM12) grow_registers<224>();
    if (WGMMA && warp >= 4) give_turn(0);
    for_each_item<KV_HEADS>(list, entries, [&](const Work work, int kv_head) {
      attend(work, kv_head, queries, keys, values, qkv, out, scale * LOG2_E, value_scale, warp,
             {masks});
    });
    if (WGMMA && warp < 4) wait_for_turn(0);
  }
}
