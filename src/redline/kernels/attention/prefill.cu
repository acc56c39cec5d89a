// Attention for prompt tokens. An item of work is up to 128 query rows that share a key head:
// a few adjacent tokens, each with all its heads. Four warps copy keys and values from the cache
// into a ring, as bf16, and eight warps run the online softmax on 16 rows each.
//
// Keys are taken in blocks of KEYS at absolute positions, and a key that a row cannot see adds
// exactly nothing to it. So a row's bits do not depend on where its prompt was cut.
//
//   HEADS, KV_HEADS, HEAD_DIM, FP8_CACHE
//   KEYS   64 or 128; fixed per card and head size, since it sets the order of the sums
//   WGMMA  use Hopper's warp-group instruction
#include "cache.cuh"
#include "ring.cuh"
#if WGMMA
#include "wgmma.cuh"
#endif

constexpr int WARPS = 8, LOADERS = 128, THREADS = WARPS * 32 + LOADERS;
constexpr int GROUP = HEADS / KV_HEADS, STAGE_BYTES = KEYS * HEAD_DIM * 2;

struct __align__(16) Work {
  int token, row, position, tokens;  // the first two of each are those of the first token
};

// Keys past `end` repeat the last one, so that a page's stale contents are never read.
DEVICE void load_stage(Ring& ring, u8* stages, const Cached* cache, const int* pages, int kv_head,
                       int first, int end) {
  constexpr int AT_ONCE = LOADERS / CHUNKS, PASSES = PAGE_TOKENS / AT_ONCE;
  const int thread = threadIdx.x - WARPS * 32, chunk = thread % CHUNKS;
  u8* stage = stages + ring.stage * STAGE_BYTES;
  ring.wait_empty();
#pragma unroll
  for (int base = 0; base < KEYS; base += PAGE_TOKENS) {
    const int page = min(first + base, end - 1) / PAGE_TOKENS, last = end - 1 - page * PAGE_TOKENS;
    const Cached* from = cache + cache_index(pages[page], kv_head, 0) + chunk;
    [[maybe_unused]] Cached held[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int key = pass * AT_ONCE + thread / CHUNKS;
      const Cached* source = from + min(key, last) * CHUNKS;
      if constexpr (FP8_CACHE) held[pass] = load_fresh(source);
      else copy_async_16(stage + swizzled<KEYS>(base + key, chunk), source);
    }
#if FP8_CACHE
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      u32 v[4];
      from_cached(v, held[pass]);
      *(uint4*)(stage + swizzled<KEYS>(base + pass * AT_ONCE + thread / CHUNKS, chunk)) =
          make_uint4(v[0], v[1], v[2], v[3]);
    }
#endif
  }
  if constexpr (FP8_CACHE) fence_async(), barrier_arrive(ring.full());
  else barrier_arrive_after_copies(ring.full());
  ring.advance();
}

// c[16 x N] = a[16 x K] b, or += for VALUES, where b is the next stage: keys as [N][K], or
// values as [K][N].
template <int N, int K, bool VALUES>
DEVICE void multiply_stage(float* c, u32 (*a)[4], Ring& ring, const u8* stages) {
  const u8* b = stages + ring.stage * STAGE_BYTES;
  ring.wait_full();
#if WGMMA
  pin_all<N / 2>(c), pin_all<K / 4>(a[0]);
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < K / 16; k++) {
    const int offset = VALUES ? k * 16 * 128 : k / 4 * KEYS * 128 + k % 4 * 32;
    wgmma<N, VALUES>(c, a[k], describe<KEYS>(b) + offset / 16, VALUES || k > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin_all<N / 2>(c);
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < N / 2; i++) c[i] = VALUES ? c[i] : 0.f;
#pragma unroll
  for (int k = 0; k < K / 16; k++)
#pragma unroll
    for (int n = 0; n < N / 8; n += 2) {
      u32 r[4];
      if constexpr (VALUES)
        load_matrices_transposed(r, b + swizzled<KEYS>(k * 16 + lane % 16, n + lane / 16));
      else
        load_matrices(r, b + swizzled<KEYS>((n + lane / 16) * 8 + lane % 8, 2 * k + lane / 8 % 2));
      mma(c + 4 * n, a[k], r[0], r[1]), mma(c + 4 * n + 4, a[k], r[2], r[3]);
    }
#endif
  release_stage(ring.empty());
  ring.advance();
}

DEVICE void attend(const Work& work, int kv_head, Ring& ring, const u8* stages, uint4* parked,
                   const u16* queries, u16* out, float scale, float value_scale) {
  const int lane = threadIdx.x % 32, t = lane % 4;
  // This lane's two rows. Spare rows repeat the last token and are not written.
  int position[2];
  u32 head[2];
  bool real[2];
  u32 q[HEAD_DIM / 16][4];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = threadIdx.x / 32 * 16 + lane / 4 + 8 * r;
    const int token = min(row / GROUP, work.tokens - 1);
    real[r] = row / GROUP < work.tokens, position[r] = work.position + token;
    head[r] = (work.token + token) * HEADS + kv_head * GROUP + row % GROUP;
    const u32* from = (const u32*)queries + (size_t)head[r] * (HEAD_DIM / 2) + t;
#pragma unroll
    for (int k = 0; k < HEAD_DIM / 16; k++)
      q[k][r] = load_fresh(from + 8 * k), q[k][r + 2] = load_fresh(from + 8 * k + 4);
  }
  // The assembler of CUDA 13.0 lets a loop overwrite a wgmma operand that its next round needs.
  // So the queries wait in shared memory, which also frees their registers for the weights.
#pragma unroll
  for (int k = 0; k < (WGMMA ? HEAD_DIM / 16 : 0); k++)
    parked[k * WARPS * 32 + threadIdx.x] = make_uint4(q[k][0], q[k][1], q[k][2], q[k][3]);

  float acc[HEAD_DIM / 2] = {}, s[KEYS / 2] = {}, top[2] = {-1e30f, -1e30f}, total[2] = {};
  for (int first = 0; first < work.position + work.tokens; first += KEYS) {
#pragma unroll
    for (int k = 0; k < (WGMMA ? HEAD_DIM / 16 : 0); k++) {
      const uint4 v = parked[k * WARPS * 32 + threadIdx.x];
      q[k][0] = v.x, q[k][1] = v.y, q[k][2] = v.z, q[k][3] = v.w;
    }
    multiply_stage<KEYS, HEAD_DIM, false>(s, q, ring, stages);
    if (first + KEYS - 1 > work.position)
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++)
        if (i / 4 * 8 + i % 2 > position[i / 2 % 2] - first - 2 * t) s[i] = minus_infinity();

    u32 weights[KEYS / 16][4];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float largest = minus_infinity(), sum = 0.f;
#pragma unroll
      for (int i = 2 * r; i < KEYS / 2; i += 4) largest = fmaxf(largest, fmaxf(s[i], s[i + 1]));
      const float new_top = fmaxf(top[r], lanes_max<1, 4>(largest) * scale);
      const float kept = fast_exp2(top[r] - new_top);
#pragma unroll
      for (int n = 0; n < KEYS / 8; n++) {
        const float a = fast_exp2(fmaf(s[4 * n + 2 * r], scale, -new_top));
        const float b = fast_exp2(fmaf(s[4 * n + 2 * r + 1], scale, -new_top));
        weights[n / 2][n % 2 * 2 + r] = to_bf16x2(a, b);
        sum += a + b;
      }
      top[r] = new_top, total[r] = fmaf(total[r], kept, sum);
#pragma unroll
      for (int i = 2 * r; i < HEAD_DIM / 2; i += 4) acc[i] *= kept, acc[i + 1] *= kept;
    }
    multiply_stage<HEAD_DIM, KEYS, true>(acc, weights, ring, stages);
  }

#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float factor = value_scale * fast_reciprocal(lanes_sum<1, 4>(total[r]));
    u32* to = (u32*)out + (size_t)head[r] * (HEAD_DIM / 2) + t;
#pragma unroll
    for (int n = 0; n < HEAD_DIM / 8; n++)
      if (real[r]) to[4 * n] = to_bf16x2(acc[4 * n + 2 * r] * factor, acc[4 * n + 2 * r + 1] * factor);
  }
}

KERNEL(THREADS, 1)
prefill(const u16* queries, const Cached* keys, const Cached* values, const int* page_table,
        const Work* list, const int* count, u16* out, int pages_per_row, float scale,
        float value_scale, int stage_count) {
  DYNAMIC_SHARED(stages);
  uint4* parked = (uint4*)(stages + stage_count * STAGE_BYTES);
  Ring ring(parked + (WGMMA ? WARPS * 16 * CHUNKS : 0), stage_count);
  ring.init(LOADERS, WARPS);
  const int entries = load_fresh(count);
  pdl_wait();
  pdl_release();
  if (warp_index() >= WARPS) {
    if constexpr (WGMMA) shrink_registers<56>();
    walk(list, entries, [&](const Work work, int kv_head) {
      const int* pages = page_table + (size_t)work.row * pages_per_row;
      const int end = work.position + work.tokens;
      for (int first = 0; first < end; first += KEYS) {
        load_stage(ring, stages, keys, pages, kv_head, first, end);
        load_stage(ring, stages, values, pages, kv_head, first, end);
      }
    });
  } else {
    if constexpr (WGMMA) grow_registers<224>();
    walk(list, entries, [&](const Work work, int kv_head) {
      attend(work, kv_head, ring, stages, parked, queries, out, scale * LOG2_E, value_scale);
    });
  }
}
