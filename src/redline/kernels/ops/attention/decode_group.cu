// GQA decode attention for several tokens at once: a request's drafts, or requests that share a
// prefix. A block reads each page once for up to TOKENS tokens, and gives each the bits that
// decode.cu would. rope.cu must have rotated the queries and cached the tokens.
//
// Each token has a warp, which ends the token's splits at the token's own boundaries. So tokens at
// any positions can share a block. Four more warps load the pages (decode_group_loads.cuh).
//
//   MAX_SPLITS, TOKENS, and the heads' sizes  see decode_splits.cuh; TOKENS is 4 or 8
//   STAGES  in the ring
//   WGMMA   whether four warps multiply together, with Hopper's warp-group instruction
#include "decode_group_loads.cuh"
#include "stage_products.cuh"

constexpr int ROWS = 16 * TOKENS, QUERY_BYTES = ROWS * HEAD_DIM * 2, COLUMNS = HEAD_DIM / 8;
constexpr int TEAM = WGMMA ? 4 : 1;  // the warps that multiply together
// With eight tokens a thread starts with 168 registers, which is too few for heads of 256.
constexpr bool MOVES_REGISTERS = WGMMA && TOKENS == 8 && HEAD_DIM == 256;
static_assert(!(MOVES_REGISTERS && FP8_CACHE), "the loaders would have too few registers");

struct Results {
  const u16* qkv;
  Partials partials;
  u32* out;
  float value_scale;
};

// Copies a token's query heads to its warp's 16 rows, with their dimensions in the stages' order.
DEVICE void load_queries(u8* rows, const uint4* queries, const TokenPart& own, int warp) {
  constexpr int PIECES = HEAD_DIM / 16, AT_ONCE = 32 / PIECES, PASSES = 16 / AT_ONCE;
  const int first_row = threadIdx.x % 32 / PIECES, chunk = threadIdx.x % PIECES * 2;
  const uint4* heads = queries + ((size_t)own.token * HEADS + own.kv_head * GROUP) * CHUNKS + chunk;
  uint4 held[PASSES][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * PASSES; i++) {
    const int head = first_row + i / 2 * AT_ONCE;
    if (own.has_keys() && head < GROUP)
      held[i / 2][i % 2] = load_fresh(heads + head * CHUNKS + i % 2);
  }
#pragma unroll
  for (int i = 0; i < 2 * PASSES; i++) {
    const uint4 a = held[i / 2][0], b = held[i / 2][1];
    uint4 v = held[i / 2][i % 2];
    if (FP8_CACHE) v = i % 2 ? make_uint4(a.y, a.w, b.y, b.w) : make_uint4(a.x, a.z, b.x, b.z);
    const int row = 16 * warp + first_row + i / 2 * AT_ONCE;
    *(uint4*)(rows + swizzled<ROWS>(row, chunk + i % 2)) = make_uint4(
        query_operands(v.x), query_operands(v.y), query_operands(v.z), query_operands(v.w));
  }
}

DEVICE void score_page(float (*scores)[4], const u8* queries, const u8* keys, int warp) {
  start_scores<ROWS, PAGE_TOKENS>(scores[0], queries, keys, warp);
  if constexpr (WGMMA)
    wgmma_wait<0>(), pin_all<32>(scores[0]);
  else
    fence_async();
}

// Adds a page's weighted values, in one warp. Keys past `last` repeat it: they get no weight, but
// their own rows could hold a NaN.
DEVICE void add_values(Sums<COLUMNS>& sums, const u32 (*weights)[4], const u8* values, int last) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int slice = 0; slice < 4 && last >= 0; slice++) {
    const int row = stage_row(min(key_in(2 * slice + lane / 8 % 2, lane % 8), last));
    const int mine = swizzled<PAGE_TOKENS>(row, lane / 16);
#pragma unroll
    for (int n = 0; n < COLUMNS / 2; n++) {
      u32 b[4];
      load_matrices_transposed(b, values + tile_offset<PAGE_TOKENS>(mine, 0, n));
      multiply_tiles(sums.split[2 * n], weights[slice], b);
    }
  }
  fence_async();
}

// The same in a warp group, for a page all of whose keys its tokens see.
DEVICE void add_values_together(Sums<COLUMNS>& sums, u32 (*weights)[4], const u8* values) {
  pin_all<4 * COLUMNS>(sums.split[0]), pin_all<16>(weights[0]);
  start_values<PAGE_TOKENS>(sums.split[0], weights, values), finish<0>();
  pin_all<4 * COLUMNS>(sums.split[0]);
}

// One head's splits so far, if the block merges them.
struct MergedHead {
  MergedSoftmax softmax;
  MergedSums<COLUMNS> sums;
};

// Stores a split, or merges it. After the last one, the merged result is written out.
DEVICE void end_split(const Sums<COLUMNS>& sums, const SplitSoftmax<4>& softmax, MergedHead* merged,
                      const TokenPart& own, int split, bool is_last, const Results& results) {
  const int first_word = threadIdx.x % 4 * 4;
  float total[2];
  softmax.finish(total, nullptr);
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    if (!own.has_all_splits()) {
      const int stored = own.stored_head(split, octet);
      sums.store(results.partials.sums + stored * PAIRS + first_word, octet);
      if (first_word == 0 && has_head(octet))
        results.partials.stats[stored] =
            make_uint2(__float_as_uint(softmax.top[octet]), __float_as_uint(total[octet]));
      continue;
    }
    MergedHead& head = merged[octet];
    head.sums.add(sums, octet, head.softmax.add(softmax.top[octet], total[octet]), split == 0);
  }
  if (!is_last || !own.has_all_splits()) return;
#pragma unroll 1
  for (int octet = 0; octet < OCTETS; octet++) {
    const int first_pair = pair_of_word(first_word);
    u32 gates[COLUMNS];
    load_gates<COLUMNS>(gates, gate_pairs(results.qkv, own.token, own.head(octet)) + first_pair);
    u32* out = results.out + ((size_t)own.token * HEADS + own.head(octet)) * PAIRS + first_pair;
    const float factor = output_factor(merged[octet].softmax.total, results.value_scale);
    merged[octet].sums.write(out, octet, factor, gates);
  }
}

DEVICE void attend(const u8* shared, Ring& ring, const Item& item, Item::Keys keys,
                   const TokenPart& own, const Results& results, float scale, int warp) {
  const Item::Keys team = item.keys_of<TEAM>(warp / TEAM * TEAM);
  auto stage = [&] { return ring.wait_full(), shared + QUERY_BYTES + ring.stage * STAGE_BYTES; };
  auto release = [&] { warp_arrive(ring.empty()), ring.advance(); };
  Sums<COLUMNS> sums = {};
  SplitSoftmax<4> softmax;
  // These are used once in a split, so they can wait in local memory.
  MergedHead merged[OCTETS];
  // A warp also runs the pages that only the others of its team need. What it sums before its own
  // first split is dropped at `boundary`, like a split that is not stored.
  int split = own.first_split - (own.begin > team.begin);
  auto end_of = [&](int split) { return min((split + 1) * own.split_size, own.end); };
  int boundary = own.has_keys() ? end_of(split) : NO_END;
  const int last = own.has_keys() ? own.last : -1;

#pragma unroll 1
  for (int first = keys.begin; first < keys.end; first += PAGE_TOKENS) {
    if (first < team.begin || first >= team.end) {
      for (int turn = 0; turn < 2; turn++) stage(), fence_async(), release();
      continue;
    }
    float scores[8][4];
    u32 weights[4][4];
    score_page(scores, shared, stage(), warp), release();
    softmax.mask(scores, last - first);
    softmax.weigh(weights, scores, nullptr, scale);
#pragma unroll
    for (int i = 0; i < 8 && OCTETS == 1; i++)  // constants would be miscompiled: see wgmma.py
      weights[i / 2][i % 2 * 2 + 1] = weights[i / 2][i % 2 * 2];
    if (__any_sync(ALL_LANES, softmax.kept[0] != 1.f || softmax.kept[OCTETS - 1] != 1.f))
      sums.rescale(softmax.kept);
    const u8* values = stage();
    if (WGMMA && first + PAGE_TOKENS - 1 <= team.seen_by_all)
      add_values_together(sums, weights, values);
    else
      add_values(sums, weights, values, last - first);
    release();

    if (first + PAGE_TOKENS >= boundary) {
      const bool is_last = boundary == own.end;
      if (split >= own.first_split) end_split(sums, softmax, merged, own, split, is_last, results);
      sums = {}, softmax = {}, boundary = is_last ? NO_END : end_of(++split);
    }
  }
}

KERNEL(32 * TOKENS + 128, 1)
decode_group(GRID_CONSTANT Pool keys, GRID_CONSTANT Pool values, const uint4* queries,
             const u16* qkv, const int* page_table, const DecodeWork* list, const int* count,
             u32* partial_sums, uint2* partial_stats, u32* out, int pages_per_row, float scale,
             float value_scale) {
  DYNAMIC_SHARED(shared);
  Ring ring(shared + QUERY_BYTES + STAGES * STAGE_BYTES, STAGES);
  pdl_release();
  ring.init(FILLERS, TOKENS);
  const int warp = warp_index();
  if (warp >= TOKENS) {
    if constexpr (MOVES_REGISTERS) shrink_registers<40>();
    if (!FP8_CACHE && warp > TOKENS) return;
    Loader loader(shared + QUERY_BYTES, ring, keys, values, warp - TOKENS);
    for_each_group_item(list, count, [&](const Item& item, Item::Keys needed) {
      loader.load(item, needed, page_table + (size_t)item.row * pages_per_row);
    });
    if (blockIdx.x == 0) pdl_wait();
    return;
  }
  if constexpr (MOVES_REGISTERS) grow_registers<232>();
  const Results results = {qkv, {partial_sums, partial_stats}, out, value_scale};
  for_each_group_item(list, count, [&](const Item& item, Item::Keys needed) {
    const TokenPart own = item.part_of(warp);
    auto sync = [] { WGMMA ? sync_first<32 * TOKENS>() : __syncwarp(); };
    pdl_wait(), sync();
    load_queries(shared, queries, own, warp);
    fence_async(), sync();
    attend(shared, ring, item, needed, own, results, scale * LOG2_E, warp);
  });
}
