// GQA decode attention, split along the keys as in Flash-Decoding. A block reads each page once for
// all of one token's query heads of a KV head. decode_group.cu takes several tokens at once.
//
// The warps form a pipeline. One streams pages into a ring (decode_loads.cuh), four turn keys into
// softmax weights (decode_scores.cuh), and the others add up the values (decode_values.cuh). A
// block that has all of a token's splits merges them. Otherwise it stores its splits for
// merge_partials.cu.
//
//   MAX_SPLITS, TOKENS, PICKS, and the heads' sizes  see decode_splits.cuh; TOKENS is 1
//   FUSED_ROPE  whether this kernel applies the norms and rope, and caches the token's own key and
//               value. If a token may attend to another of the step, rope.cu does that first
//   NORM, ROTATED  see rope.cuh
//   IMAGE_SLOTS    see axes.cuh
#include "decode_loads.cuh"
#include "decode_scores.cuh"
#include "decode_values.cuh"

constexpr int LOADING_WARP = SCORE_WARPS + VALUE_WARPS;

// The bound keeps a thread to 128 registers, so that the block can share its SM with the GEMMs
// before and after it.
KERNEL(512, 1)
decode(const u16* qkv, const float* query_norm, const float* key_norm, const float* rotations,
       float eps, float inverse_key_scale, float inverse_value_scale, const void* images,
       const uint4* queries, const int* picks, Cached* keys, Cached* values, const int* page_table,
       const DecodeWork* list, const int* count, u32* partial_sums, uint2* partial_stats, u32* out,
       int pages_per_row, float scale, float value_scale, int stages) {
  const Rope rope = {qkv, query_norm,        key_norm,           rotations,
                     eps, inverse_key_scale, inverse_value_scale};
  const Arguments arguments = {rope, images,         queries,    {partial_sums, partial_stats},
                               out,  scale * LOG2_E, value_scale};
  DYNAMIC_SHARED(memory);
  Pipeline pipeline(memory, stages);
  pdl_release();
  // The list has at least one entry per block, so this load is safe whatever the count.
  const int first_entry = load_entry(list, blockIdx.x), entries = load_fresh(count);
  pipeline.init();
  auto for_each = [&](auto run) { for_each_decode_item(list, entries, first_entry, run); };
  const int warp = warp_index();
  if (warp == LOADING_WARP) {
    Loader loader(pipeline, keys, values);
    for_each([&](const Item& item) {
      const int* pages = page_table + (size_t)item.row * pages_per_row;
#if PICKS
      loader.load_blocks(item, pages, picks + (size_t)item.token * PICKS);
#else
      loader.load_pages(item, arguments, pages);
#endif
    });
    if (blockIdx.x == 0) pdl_wait();
  } else if (warp < SCORE_WARPS) {
    for_each([&](const Item& item) { score_item(pipeline, item, arguments); });
  } else {
    for_each([&](const Item& item) { sum_item(pipeline, item, arguments); });
  }
}
