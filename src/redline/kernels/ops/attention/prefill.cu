// GQA prefill attention, in the style of FlashAttention-3. Four warps copy queries, keys and values
// into shared memory, and eight warps run the online softmax on 16 query rows each.
//
// Keys are taken in blocks of KEYS, and in splits of SPLIT_KEYS, both at absolute positions. Each
// split has a softmax of its own, and is then added to the sum of the splits before it, which waits
// in global memory. So a few tokens with a long context can fill the GPU. A key that a row cannot
// see adds exactly nothing to it, so a row's bits do not depend on where its prompt was cut into
// chunks, nor on which block took which split.
//
//   HEADS, KV_HEADS, HEAD_DIM, FP8_CACHE, GATED  see cache.cuh
//   KEYS        from 16 to 128. It sets the order of the sums, so only GPU and head size choose it.
//   SPLIT_KEYS  a multiple of KEYS, which sets that order too
//   STAGES      in the ring of keys, and in that of values
//   WGMMA       whether to use Hopper's warp-group instruction
//   MASK_WORDS  if defined, a token sees only the blocks of four keys that have a bit in its mask,
//               which has this many words; see mask_picks.cu
#include "online_softmax.cuh"
//   QUANTIZES   whether the output is also written to `quantized`; see activations.cuh
#include "activations.cuh"
#include "prefill_loads.cuh"
#include "stage_products.cuh"

// A thread starts with 168 registers. The loaders keep this many, and give the rest to the others.
constexpr int LOADER_REGISTERS = FP8_CACHE && WGMMA ? 88 : HEAD_DIM < 256 || FP8_CACHE ? 72 : 56;

#if MASK_WORDS
// The masks of this lane's two rows. Their bits for a block of keys are loaded before its GEMM.
struct Masks {
  const u32* words;
  u32 next[2], bits[2];  // `next` counts blocks of four keys, from the first token's first

  DEVICE void start(int r, int token, int key) { next[r] = token * (MASK_WORDS * 32) + key / 4; }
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
  DEVICE void start(int, int, int) {}
  DEVICE void load() {}
  DEVICE void apply(float*) {}
};
#endif

template <bool VALUE>
struct Flag {
  static constexpr bool value = VALUE;
};

// One of this lane's two query rows.
DEVICE int own_row(int warp, int r) { return warp * 16 + threadIdx.x % 32 / 4 + 8 * r; }

// A warp's sums over an item's splits so far. Each lane has a column.
struct Partial {
  float4 acc[HEAD_DIM / 8][32];
  float4 softmax[32];  // `top` and `total`

  DEVICE void store(const float* sums, const Softmax& s) {
    const int lane = threadIdx.x % 32;
    softmax[lane] = make_float4(s.top[0], s.top[1], s.total[0], s.total[1]);
#pragma unroll
    for (int n = 0; n < HEAD_DIM / 8; n++) store_floats<4>((float*)&acc[n][lane], sums + 4 * n);
  }

  DEVICE void add_to(float* sums, Softmax& s) const {
    const int lane = threadIdx.x % 32;
    float v[4], theirs[2], ours[2];
    load_floats<4>(v, (const float*)&softmax[lane]);
#pragma unroll
    for (int r = 0; r < 2; r++) s.merge(r, v[r], v[2 + r], theirs[r], ours[r]);
#pragma unroll
    for (int n = 0; n < HEAD_DIM / 8; n++) {
      load_floats<4>(v, (const float*)&acc[n][lane]);
#pragma unroll
      for (int i = 0; i < 4; i++)
        sums[4 * n + i] = fmaf(sums[4 * n + i], ours[i / 2], v[i] * theirs[i / 2]);
    }
  }
};

// Writes a row's result, with its gate.
DEVICE void store_output(u16* out, u8* quantized, const u16* qkv, u32 head, bool is_used,
                         const float* acc, float factor) {
  const int own = threadIdx.x % 4;
  uint4 *to = (uint4*)out + (size_t)head * CHUNKS + own, gates[CHUNKS / 4], group[4];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk += 4)
    gates[chunk / 4] = load_gate(qkv, head / HEADS, head % HEADS, chunk + own);
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk += 4) {
    u32 words[4];
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const float* pair = acc + 4 * (chunk + j);
      words[j] = to_bf16x2(pair[0] * factor, pair[1] * factor);
    }
    transpose_fours(words);
    uint4& result = group[chunk / 4 % 4];
    result = apply_gate(make_uint4(words[0], words[1], words[2], words[3]), gates[chunk / 4]);
    if (is_used) to[chunk] = result;
    if (QUANTIZES && chunk % 16 == 12) {
      u8* row = is_used ? quantized + (size_t)(head / HEADS) * 2 * HEADS * HEAD_DIM : nullptr;
      store_group<4>(row, HEADS * HEAD_DIM, head % HEADS * CHUNKS + chunk - 12 + own, group);
    }
  }
}

// Computes one unit. The scores of a block of keys and the values of the block before are
// multiplied together. The two warp groups take turns to start their GEMMs, so that one group's
// softmax hides behind the other's GEMMs.
DEVICE void attend(float* acc, Softmax& softmax, const Unit& unit, Buffers& queries, Buffers& keys,
                   Buffers& values, Masks masks, float scale, int warp) {
  // These positions count from the split's start.
  const int position = uniform(unit.position - unit.first_key());
  const int end = uniform(unit.end_key() - unit.first_key());
  auto own_token = [&](int r) { return min(own_row(warp, r) / GROUP, unit.tokens - 1); };
#pragma unroll
  for (int r = 0; r < 2; r++) masks.start(r, unit.token + own_token(r), unit.first_key());
  int first = 0;
  float s[KEYS / 2];
  u32 weights[KEYS / 16][4];

  auto take_block = [&](auto is_first, auto masked) {
    masks.load();
    keys.ring.wait_full();
    if constexpr (WGMMA) wait_for_turn(warp / 4);
    start_scores<ROWS, KEYS>(s, queries.stages, keys.current(), warp);
    if constexpr (!is_first.value)
      values.ring.wait_full(), start_values<KEYS>(acc, weights, values.current());
    if constexpr (WGMMA) give_turn(1 - warp / 4);
    finish<!is_first.value>();
    keys.release();
    masks.apply(s);
    int visible[2] = {};
#pragma unroll
    for (int r = 0; r < 2 * masked.value; r++) visible[r] = position - first + own_token(r);
    softmax.weigh<KEYS, masked.value>(s, visible, scale);
    first += KEYS;
    if constexpr (!is_first.value) {
      finish<0>();
      values.release();
      pin_all<HEAD_DIM / 2>(acc);
      if (__any_sync(ALL_LANES, softmax.kept[0] != 1.f || softmax.kept[1] != 1.f))
#pragma unroll
        for (int i = 0; i < HEAD_DIM / 2; i++) acc[i] *= softmax.kept[i / 2 % 2];
    }
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++)
      weights[i / 4][i % 4] =
          FP8_CACHE ? to_fp16x2(s[2 * i], s[2 * i + 1]) : to_bf16x2(s[2 * i], s[2 * i + 1]);
    pin_all<HEAD_DIM / 2>(acc), pin_all<KEYS / 4>(weights[0]);
  };

  queries.ring.wait_full();
  take_block(Flag<true>(), Flag<true>());
  while (first + KEYS <= min(position + 1, end)) take_block(Flag<false>(), Flag<false>());
#pragma unroll 1
  while (first < end) take_block(Flag<false>(), Flag<true>());
  queries.release();
  values.ring.wait_full();
  start_values<KEYS>(acc, weights, values.current());
  finish<0>();
  values.release();
  pin_all<HEAD_DIM / 2>(acc);
}

// `counters` has the counter of units, and then one for each of `partials`, which says how many
// splits that holds. All are 0 between launches.
KERNEL(THREADS, 1)
prefill(GRID_CONSTANT TensorMap key_boxes, GRID_CONSTANT TensorMap value_boxes,
        const Cached* all_keys, const Cached* all_values, const uint4* all_queries, const u16* qkv,
        const int* page_table, const Work* list, const int* count, Partial* partials, int* counters,
        u16* out, u8* quantized, int pages_per_row, float scale, float value_scale,
        const u32* masks) {
  DYNAMIC_SHARED(shared);
  u8* spare = shared + QUERY_BYTES + 2 * STAGES * STAGE_BYTES;
  UnitQueue& queue = *(UnitQueue*)(spare + SPARE_BYTES);
  u64* barriers = (u64*)(&queue + 1);
  Buffers queries = {shared, Ring(barriers, 1)};
  Buffers keys = {shared + QUERY_BYTES, Ring(barriers + 2, STAGES)};
  Buffers values = {keys.stages + STAGES * STAGE_BYTES, Ring(barriers + 2 + 2 * STAGES, STAGES)};
  if (threadIdx.x == 0) queue.source.init(list, load_fresh(count), counters);
  Ring(queue.barriers, queue.DEPTH).prepare(1, THREADS / 32);
  queries.ring.prepare(LOADERS, WARPS);
  Ring(keys.ring.barriers, 2 * STAGES).init(TEAM, WARPS);
  const int warp = warp_index();
  pdl_wait();
  pdl_release();
  if (warp >= WARPS) {
    if constexpr (WGMMA || IS_SM12) shrink_registers<LOADER_REGISTERS>();
    const bool has_keys = warp < WARPS + TEAM / 32;
    Buffers stages = {has_keys ? keys.stages : values.stages,
                      Ring(has_keys ? keys.ring.barriers : values.ring.barriers, STAGES)};
    const Pool pool = {has_keys ? all_keys : all_values, has_keys ? &key_boxes : &value_boxes,
                       (uint4*)(spare + !has_keys * (SPARE_BYTES / 2))};
    queue.for_each(threadIdx.x == WARPS * 32, [&](const Unit& unit) {
      load_unit(unit, queries, stages, all_queries, pool,
                page_table + (size_t)unit.row * pages_per_row);
    });
    return;
  }
  if constexpr (WGMMA || IS_SM12) grow_registers<(504 - LOADER_REGISTERS) / 2>();
  if (WGMMA && warp >= 4) give_turn(0);
  queue.for_each(false, [&](const Unit& unit) {
    float acc[HEAD_DIM / 2] = {};
    Softmax softmax;
    attend(acc, softmax, unit, queries, keys, values, {masks}, scale * LOG2_E, warp);

    const u32 own = unit.slot * WARPS + warp;
    int* summed = counters + 1 + own;
    Partial* partial = partials + own;
    const bool leads = threadIdx.x % 32 == 0;
    const int split = uniform(unit.split);
    // With trap_if_stuck here, the compiler would keep nothing in uniform registers.
    while (split && !__any_sync(ALL_LANES, leads && add_and_publish(summed, 0) == split))
      between_polls();
    __syncwarp();
    if (split) partial->add_to(acc, softmax);
    if (!uniform(unit.is_last())) {
      partial->store(acc, softmax);
      __syncwarp();
      if (leads) add_and_publish(summed, 1);
      return;
    }
    if (leads && split) *summed = 0;
#pragma unroll
    for (int r = 0; r < 2; r++)
      store_output(out, quantized, qkv, unit.head_of(own_row(warp, r)),
                   own_row(warp, r) / GROUP < unit.tokens, acc + 2 * r,
                   value_scale * fast_reciprocal(lanes_sum<1, 4>(softmax.total[r])));
  });
  if (WGMMA && warp < 4) wait_for_turn(0);
}
