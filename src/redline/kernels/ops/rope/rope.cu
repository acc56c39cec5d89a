// Applies rope and writes the KV cache, for steps in which tokens attend to each other. If
// `queries` is not null, it also writes the rotated queries there.
#include "rope.cuh"

constexpr int THREADS = 128;

KERNEL(THREADS, 1)
rope(const u16* qkv, const float* query_norm, const float* key_norm, const float* rotations,
     float eps, float inverse_key_scale, float inverse_value_scale,
#if IMAGE_SLOTS
     const ImageEntry* images, const int* rows,
#endif
     const int* count, const int* positions, const int* slots, uint4* queries, Cached* keys,
     Cached* values) {
  pdl_release();
  const Rope inputs = {qkv, query_norm,        key_norm,           rotations,
                       eps, inverse_key_scale, inverse_value_scale};
  const int tokens = load_fresh(count), first = blockIdx.x * (THREADS / LANES);
  if (first >= tokens * ALL_HEADS) return blockIdx.x ? void() : pdl_wait();
  const int index = first + threadIdx.x / LANES, head = index % ALL_HEADS;
  const int token = min(index / ALL_HEADS, tokens - 1), slot = load_fresh(slots + token);
#if IMAGE_SLOTS
  const Axes position = axes_of(images, load_fresh(rows + token), load_fresh(positions + token));
#else
  const int position = load_fresh(positions + token);
#endif
  const RotatedHead mine(inputs, token, position, head);
  if (index >= tokens * ALL_HEADS) return;
  if (mine.is_query())
    return queries ? mine.store_query(queries + ((size_t)token * HEADS + head) * CHUNKS) : void();
  const size_t at = cache_index(slot / PAGE_TOKENS, (head - HEADS) % KV_HEADS, slot % PAGE_TOKENS);
  mine.store_cached(inputs, (mine.is_value() ? values : keys) + at);
}
