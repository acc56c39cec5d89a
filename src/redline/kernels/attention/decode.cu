// Attention for generated tokens. Keys and values go from memory straight to registers as the
// tensor cores' 16-row operand; the query heads that share them are the 8-column operand.
//
// The order of the sums depends only on the query's position. That fixes the splits (work.py);
// in a split, WARPS warps take tiles of 16 keys in turn; the warps are merged in order, and then
// the splits are folded in order. It makes no difference whether one block computes all the
// splits, or several do and the last to finish folds them.
//
//   HEADS, KV_HEADS, HEAD_DIM, FP8_CACHE
#include "cache.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32, FEW_ITEMS = 192;
constexpr int GROUP = HEADS / KV_HEADS, HEAD_TILES = (GROUP + 7) / 8;
constexpr int PITCH = HEAD_DIM + 4;  // a head's sums, then its largest score and its total weight
// After the warps are merged, a thread owns eight dimensions of one head, PASSES times.
constexpr int PASSES = (GROUP * CHUNKS + THREADS - 1) / THREADS;

struct Work {
  int token, row, position, split_tokens;
  int first_split, end_split, splits, first_partial;
};

// An unnormalized softmax average. Scores are in powers of two.
struct Partial {
  float sums[8], top, total;

  static DEVICE Partial none() { return {{}, -1e30f, 0.f}; }

  DEVICE void fold(const Partial& next) {
    const float both = fmaxf(top, next.top);
    const float mine = fast_exp2(top - both), theirs = fast_exp2(next.top - both);
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] = fmaf(sums[i], mine, next.sums[i] * theirs);
    top = both, total = fmaf(total, mine, next.total * theirs);
  }
};

// One warp's share of the keys from `begin` to `end`, written to `out` as [head][PITCH].
DEVICE void attend_split(float* out, const u32 (*q)[HEAD_DIM / 32][4], const Cached* keys,
                         const Cached* values, const int* pages, int kv_head, int begin, int end,
                         float scale) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  Cached k[2][HEAD_DIM / 32], v[4][HEAD_DIM / 64];
  // Keys past the end repeat the last one, and get no weight.
  auto at = [&](int page, int key) {
    return cache_index(page, kv_head, min(key, end - 1) % PAGE_TOKENS);
  };
  auto load_keys = [&](int page, int first) {
#pragma unroll
    for (int r = 0; r < 2; r++)
#pragma unroll
      for (int c = 0; c < HEAD_DIM / 32; c++)
        k[r][c] = load_fresh(keys + at(page, first + g + 8 * r) + 4 * c + t);
  };
  auto load_values = [&](int page, int first) {
#pragma unroll
    for (int r = 0; r < 4; r++)
#pragma unroll
      for (int c = 0; c < HEAD_DIM / 64; c++)
        v[r][c] = load_fresh(values + at(page, first + 2 * t + r % 2 + r / 2 * 8) + 8 * c + g);
  };
  auto page_of = [&](int key) { return pages[min(key, end - 1) / PAGE_TOKENS]; };

  float acc[HEAD_TILES][HEAD_DIM / 16][4] = {}, top[HEAD_TILES][2], total[HEAD_TILES][2] = {};
#pragma unroll
  for (int h = 0; h < HEAD_TILES; h++) top[h][0] = top[h][1] = Partial::none().top;
  int first = begin + threadIdx.x / 32 * 16;
  if (first < end) load_keys(page_of(first), first), load_values(page_of(first), first);

  for (; first < end; first += WARPS * 16) {
    const int next = first + WARPS * 16, next_page = page_of(next);
    float s[HEAD_TILES][4] = {};  // key g + 8 (i / 2), head 2t + i % 2
#pragma unroll
    for (int c = 0; c < HEAD_DIM / 32; c++) {
      u32 upper[4], lower[4];
      from_cached(upper, k[0][c]), from_cached(lower, k[1][c]);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const u32 a[4] = {upper[i], lower[i], upper[i + 1], lower[i + 1]};
#pragma unroll
        for (int h = 0; h < HEAD_TILES; h++) mma(s[h], a, q[h][c][i], q[h][c][i + 1]);
      }
    }
    if (next < end) load_keys(next_page, next);

    u32 weights[HEAD_TILES][2];
#pragma unroll
    for (int h = 0; h < HEAD_TILES; h++) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        s[h][i] = first + g + i / 2 * 8 < end ? s[h][i] * scale : minus_infinity();
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const float new_top = fmaxf(top[h][j], lanes_max<4>(fmaxf(s[h][j], s[h][j + 2])));
        const float kept = fast_exp2(top[h][j] - new_top);
        s[h][j] = fast_exp2(s[h][j] - new_top), s[h][j + 2] = fast_exp2(s[h][j + 2] - new_top);
        top[h][j] = new_top, total[h][j] = fmaf(total[h][j], kept, s[h][j] + s[h][j + 2]);
#pragma unroll
        for (int d = 0; d < HEAD_DIM / 16; d++) acc[h][d][j] *= kept, acc[h][d][j + 2] *= kept;
      }
      weights[h][0] = transpose_matrix(to_bf16x2(s[h][0], s[h][1]));
      weights[h][1] = transpose_matrix(to_bf16x2(s[h][2], s[h][3]));
    }

    // Rows g and g + 8 of product 4c + i are dimensions 64c + 8g + 2i and the one after.
#pragma unroll
    for (int c = 0; c < HEAD_DIM / 64; c++) {
      u32 rows[4][4];
#pragma unroll
      for (int r = 0; r < 4; r++) from_cached(rows[r], v[r][c]);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 a[4] = {
            __byte_perm(rows[0][i], rows[1][i], 0x5410), __byte_perm(rows[0][i], rows[1][i], 0x7632),
            __byte_perm(rows[2][i], rows[3][i], 0x5410), __byte_perm(rows[2][i], rows[3][i], 0x7632)};
#pragma unroll
        for (int h = 0; h < HEAD_TILES; h++) mma(acc[h][4 * c + i], a, weights[h][0], weights[h][1]);
      }
    }
    if (next < end) load_values(next_page, next);
  }

#pragma unroll
  for (int h = 0; h < HEAD_TILES; h++)
#pragma unroll
    for (int j = 0; j < 2; j++) {
      const int head = 8 * h + 2 * t + j;
      const float sum = lanes_sum<4>(total[h][j]);
      if (head >= GROUP) continue;
#pragma unroll
      for (int d = 0; d < HEAD_DIM / 16; d += 2)
        *(float4*)(out + head * PITCH + d / 4 * 64 + 8 * g + d % 4 * 2) =
            make_float4(acc[h][d][j], acc[h][d][j + 2], acc[h][d + 1][j], acc[h][d + 1][j + 2]);
      if (g == 0) out[head * PITCH + HEAD_DIM] = top[h][j], out[head * PITCH + HEAD_DIM + 1] = sum;
    }
}

KERNEL(THREADS, 2)
decode(const u16* queries, const Cached* keys, const Cached* values, const int* page_table,
       const Work* list, const int* count, float* partials, int* arrivals, u16* out,
       int pages_per_row, float scale, float value_scale) {
  DYNAMIC_SHARED(shared);
  float* by_warp = (float*)shared;  // [WARPS][GROUP][PITCH]
  pdl_release();
  const int lane = threadIdx.x % 32, items = load_fresh(count) * KV_HEADS;
  if (blockIdx.x == 0 && items == 0) pdl_wait();

  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const Work work = list[item / KV_HEADS];
    const int kv_head = item % KV_HEADS, length = work.position + 1;
    const int* pages = page_table + (size_t)work.row * pages_per_row;
    // With few blocks, latency rules: move the first pages to L2 while the previous kernel runs.
    const int key = work.first_split * work.split_tokens + threadIdx.x / 2 * PAGE_TOKENS;
    if (items <= FEW_ITEMS && threadIdx.x < 8 && key < min(length, work.end_split * work.split_tokens))
      prefetch_l2((threadIdx.x % 2 ? values : keys) + cache_index(pages[key / PAGE_TOKENS], kv_head, 0),
                  min(PAGE_TOKENS, length - key) * CHUNKS * sizeof(Cached));
    pdl_wait();

    const size_t first_head = (size_t)work.token * HEADS + kv_head * GROUP;
    u32 q[HEAD_TILES][HEAD_DIM / 32][4];
#pragma unroll
    for (int h = 0; h < HEAD_TILES; h++)
#pragma unroll
      for (int c = 0; c < HEAD_DIM / 32; c++) {
        const size_t head = first_head + min(8 * h + lane / 4, GROUP - 1);
        const uint4 v = load_fresh((const uint4*)queries + head * CHUNKS + 4 * c + lane % 4);
        q[h][c][0] = v.x, q[h][c][1] = v.y, q[h][c][2] = v.z, q[h][c][3] = v.w;
      }

    const bool alone = work.end_split - work.first_split == work.splits;
    auto partial_at = [&](int split, int head) {
      return partials + ((size_t)(work.first_partial + split) * HEADS + kv_head * GROUP + head) * PITCH;
    };
    auto for_my_outputs = [&](auto run) {
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const int i = pass * THREADS + threadIdx.x;
        if (i < GROUP * CHUNKS) run(pass, i / CHUNKS, i % CHUNKS * 8);
      }
    };
    Partial result[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) result[pass] = Partial::none();

    for (int split = work.first_split; split < work.end_split; split++) {
      const int begin = split * work.split_tokens;
      attend_split(by_warp + threadIdx.x / 32 * GROUP * PITCH, q, keys, values, pages, kv_head,
                   begin, min(length, begin + work.split_tokens), scale * LOG2_E);
      __syncthreads();
      for_my_outputs([&](int pass, int head, int dimension) {
        Partial merged = Partial::none();
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
          const float* from = by_warp + (warp * GROUP + head) * PITCH;
          const float4 a = *(const float4*)(from + dimension), b = *(const float4*)(from + dimension + 4);
          merged.fold({{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, from[HEAD_DIM], from[HEAD_DIM + 1]});
        }
        if (alone) return result[pass].fold(merged);
        float* to = partial_at(split, head);
        store_floats<8>(to + dimension, merged.sums);
        if (dimension == 0) to[HEAD_DIM] = merged.top, to[HEAD_DIM + 1] = merged.total;
      });
      __syncthreads();
    }

    if (!alone && !arrive_last(arrivals + work.first_partial * KV_HEADS + kv_head, work.splits))
      continue;
    for_my_outputs([&](int pass, int head, int dimension) {
      constexpr int AT_ONCE = 8;  // loads in flight
      for (int split = 0; !alone && split < work.splits; split += AT_ONCE) {
        Partial parts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
          if (split + i >= work.splits) break;
          const float* from = partial_at(split + i, head);
          load_floats<8>(parts[i].sums, from + dimension);
          const uint2 tail = load_fresh((const uint2*)(from + HEAD_DIM));
          parts[i].top = __uint_as_float(tail.x), parts[i].total = __uint_as_float(tail.y);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
          if (split + i < work.splits) result[pass].fold(parts[i]);
      }
      const float factor = value_scale * fast_reciprocal(result[pass].total);
#pragma unroll
      for (int i = 0; i < 8; i++) result[pass].sums[i] *= factor;
      *(uint4*)(out + (first_head + head) * HEAD_DIM + dimension) = pack_bf16x8(result[pass].sums);
    });
  }
}
