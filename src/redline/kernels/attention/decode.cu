// Attention for generated tokens. One warp streams pages into a ring. Four warps take 16 keys of
// each page as the tensor cores' wide operand; the query heads that share them are the narrow one.
// They rotate the token's own queries, key and value themselves, and cache the last two.
//
// The order of the sums depends only on the query's position, which fixes the splits (work.py).
// In a split each warp keeps its own sums; the warps are merged in order, and then the splits are
// folded in order. It makes no difference whether one block computes all the splits, or several
// do and the last to finish folds them.
//
//   HEADS, KV_HEADS, HEAD_DIM, FP8_CACHE, GATED, NORM, ROTATED
//   SHARES  blocks that divide a key head's query heads among them, which changes no bit
//   TEAMS   2 gives each tile of eight heads four warps of its own, which changes none either
#include "ring.cuh"
#include "rope.cuh"
#include "work.cuh"

constexpr int WARPS = 4, THREADS = TEAMS * WARPS * 32;  // that compute
constexpr int PARTS = KV_HEADS * SHARES, GROUP = HEADS / PARTS,
              HEAD_TILES = (GROUP + 7) / 8 / TEAMS;  // of a warp
constexpr int TILE_HEADS = GROUP < 8 ? GROUP : 8;
constexpr int PITCH = HEAD_DIM + 4;  // a head's sums, then its largest score and its total weight
// After the warps are merged, a thread owns eight dimensions of one head, PASSES times.
constexpr int PASSES = (GROUP * CHUNKS + THREADS - 1) / THREADS;
// A stage holds a page's keys or its values, in quarters that start in different banks.
constexpr int ROW_BYTES = CHUNKS * sizeof(Cached), QUARTER_BYTES = 16 * ROW_BYTES + 32;
constexpr int STAGE_BYTES = 4 * QUARTER_BYTES;

// Sixteen wide heads leave no registers for their queries, which then stay in shared memory.
constexpr bool HOLD_QUERIES = TEAMS * HEAD_TILES * HEAD_DIM <= 256;
typedef DecodeWork Work;

DEVICE int team() { return TEAMS > 1 ? threadIdx.x / 32 / WARPS : 0; }

// The token's own heads, rotated.
struct Fresh {
  uint4 queries[GROUP][CHUNKS + 4];  // padded, to spread them over the banks
  Cached key[CHUNKS], value[CHUNKS];

  // This lane's right operands for a tile of heads and 32 dimensions.
  DEVICE uint4 operands(int tile, int c) const {
    const int lane = threadIdx.x % 32;
    return queries[min(8 * (tile + team()) + lane / 4, GROUP - 1)][4 * c + lane % 4];
  }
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

DEVICE void load_pages(const Work& work, int kv_head, Ring& ring, u8* stages, const Cached* keys,
                       const Cached* values, const int* pages) {
  const int lane = threadIdx.x % 32, end = work.end_of(work.end_split - 1);
  const int begin = work.first_split * work.split_tokens;
  int upcoming;
  for (int first = begin, i = 0; first < end; first += PAGE_TOKENS, i++) {
    if (i % 32 == 0) upcoming = pages[min(first / PAGE_TOKENS + lane, (end - 1) / PAGE_TOKENS)];
    const size_t at = cache_index(__shfl_sync(ALL_LANES, upcoming, i % 32), kv_head, 16 * lane);
    const int rows = min(PAGE_TOKENS, work.position - first), mine = min(16, rows - 16 * lane);
    if (first + rows > work.settled) pdl_wait();
#pragma unroll
    for (int is_value = 0; is_value < 2; is_value++, ring.advance()) {
      ring.wait_empty();
      if (lane == 0) barrier_expect(ring.full(), rows * ROW_BYTES);
      __syncwarp();
      if (mine > 0)
        copy_bulk(stages + ring.stage * STAGE_BYTES + lane * QUARTER_BYTES,
                  (is_value ? values : keys) + at, mine * ROW_BYTES, ring.full(),
                  streaming_policy());
    }
  }
}

// The key of a page that this warp puts in row `r` of its products. Lanes that read together get
// different quarters.
DEVICE int key_in_row(int r) {
  return 16 * (r % 8 / 2 ^ r % 2 * 2) + 4 * (threadIdx.x / 32 % WARPS) + r / 8 * 2 + r % 2;
}

// One warp's share of the keys from `begin` to `end`. Each tile of eight heads in turn is written
// to `out` as [head][PITCH] and given to `merge`: sixteen wide heads at once would not fit 99 KB.
template <typename Merge>
DEVICE void attend_split(float* out, const uint4 (*held)[HEAD_DIM / 32], Ring& ring,
                         const u8* stages, const Fresh& fresh, int begin, int end, int position,
                         float scale, Merge merge) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  float acc[HEAD_TILES][HEAD_DIM / 16][4] = {}, top[HEAD_TILES][2], total[HEAD_TILES][2] = {};
#pragma unroll
  for (int h = 0; h < HEAD_TILES; h++) top[h][0] = top[h][1] = Partial::none().top;

  for (int first = begin; first < end; first += PAGE_TOKENS) {
    // Keys past the token's own repeat that one, and get no weight.
    auto row = [&](int r, const Cached* own) {
      const int key = key_in_row(r);
      if (first + key >= position) return own;
      return (const Cached*)(stages + ring.stage * STAGE_BYTES + key / 16 * QUARTER_BYTES +
                             key % 16 * ROW_BYTES);
    };
    float halves[2][HEAD_TILES][4] = {};  // two short chains; row g + 8 (i / 2), head 2t + i % 2
    ring.wait_full();
#pragma unroll
    for (int c = 0; c < HEAD_DIM / 32; c++) {
      u32 upper[4], lower[4];
      from_cached(upper, row(g, fresh.key)[4 * c + t]);
      from_cached(lower, row(g + 8, fresh.key)[4 * c + t]);
      const u32 a[2][4] = {{upper[0], lower[0], upper[1], lower[1]},
                           {upper[2], lower[2], upper[3], lower[3]}};
#pragma unroll
      for (int h = 0; h < HEAD_TILES; h++) {
        const uint4 q = HOLD_QUERIES ? held[h][c] : fresh.operands(h, c);
        mma(halves[0][h], a[0], q.x, q.y), mma(halves[1][h], a[1], q.z, q.w);
      }
    }
    release_stage(ring.empty()), ring.advance();

    u32 weights[HEAD_TILES][2];
#pragma unroll
    for (int h = 0; h < HEAD_TILES; h++) {
      float s[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        s[i] = first + key_in_row(g + i / 2 * 8) < end ? (halves[0][h][i] + halves[1][h][i]) * scale
                                                       : minus_infinity();
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const float new_top = fmaxf(top[h][j], lanes_max<4>(fmaxf(s[j], s[j + 2])));
        const float kept = fast_exp2(top[h][j] - new_top);
        s[j] = fast_exp2(s[j] - new_top), s[j + 2] = fast_exp2(s[j + 2] - new_top);
        top[h][j] = new_top, total[h][j] = fmaf(total[h][j], kept, s[j] + s[j + 2]);
#pragma unroll
        for (int d = 0; d < HEAD_DIM / 16; d++) acc[h][d][j] *= kept, acc[h][d][j + 2] *= kept;
      }
      weights[h][0] = transpose_matrix(to_bf16x2(s[0], s[1]));
      weights[h][1] = transpose_matrix(to_bf16x2(s[2], s[3]));
    }

    // Rows g and g + 8 of product 4c + i are dimensions 64c + 8g + 2i and the one after.
    ring.wait_full();
#pragma unroll
    for (int c = 0; c < HEAD_DIM / 64; c++) {
      u32 v[4][4];
#pragma unroll
      for (int r = 0; r < 4; r++)
        from_cached(v[r], row(2 * t + r % 2 + r / 2 * 8, fresh.value)[8 * c + g]);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32 a[4] = {
            __byte_perm(v[0][i], v[1][i], 0x5410), __byte_perm(v[0][i], v[1][i], 0x7632),
            __byte_perm(v[2][i], v[3][i], 0x5410), __byte_perm(v[2][i], v[3][i], 0x7632)};
#pragma unroll
        for (int h = 0; h < HEAD_TILES; h++)
          mma(acc[h][4 * c + i], a, weights[h][0], weights[h][1]);
      }
    }
    release_stage(ring.empty()), ring.advance();
  }

#pragma unroll
  for (int h = 0; h < HEAD_TILES; h++) {
#pragma unroll
    for (int j = 0; j < 2; j++) {
      const int head = 2 * t + j;
      const float sum = lanes_sum<4>(total[h][j]);
      if (8 * (h + team()) + head >= GROUP) continue;
#pragma unroll
      for (int d = 0; d < HEAD_DIM / 16; d += 2)
        *(float4*)(out + head * PITCH + d / 4 * 64 + 8 * g + d % 4 * 2) =
            make_float4(acc[h][d][j], acc[h][d][j + 2], acc[h][d + 1][j], acc[h][d + 1][j + 2]);
      if (g == 0) out[head * PITCH + HEAD_DIM] = top[h][j], out[head * PITCH + HEAD_DIM + 1] = sum;
    }
    sync_first<THREADS>();
    merge(h);
    sync_first<THREADS>();
  }
}

// Calls `run` with a pass, a head and a first dimension.
template <typename Run>
DEVICE void for_my_outputs(Run run) {
#pragma unroll
  for (int pass = 0; pass < PASSES; pass++) {
    const int i = pass * THREADS + threadIdx.x;
    if (i < GROUP * CHUNKS) run(pass, i / CHUNKS, i % CHUNKS * 8);
  }
}

DEVICE void fold_stored(Partial& result, const float* first, int dimension, int splits) {
  constexpr int AT_ONCE = TEAMS == 1 && PASSES <= 2 ? 12 : 9;  // loads in flight
  for (int split = 0; split < splits; split += AT_ONCE) {
    Partial parts[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const float* from = first + min(split + i, splits - 1) * HEADS * PITCH;
      load_floats<8>(parts[i].sums, from + dimension);
      const uint2 tail = load_fresh((const uint2*)(from + HEAD_DIM));
      parts[i].top = __uint_as_float(tail.x), parts[i].total = __uint_as_float(tail.y);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (split + i < splits) result.fold(parts[i]);
  }
}

KERNEL(THREADS + 32, 1)
decode(const u16* qkv, const float* query_norm, const float* key_norm, const float* rotations,
       float eps, float inverse_key_scale, float inverse_value_scale, Cached* keys, Cached* values,
       const int* page_table, const Work* list, const int* count, float* partials, int* arrivals,
       u16* out, int pages_per_row, float scale, float value_scale, int stage_count) {
  const Rope rope = {qkv, query_norm,        key_norm,           rotations,
                     eps, inverse_key_scale, inverse_value_scale};
  DYNAMIC_SHARED(stages);
  float* by_warp = (float*)(stages + stage_count * STAGE_BYTES);  // [warp][TILE_HEADS][PITCH]
  Fresh& fresh = *(Fresh*)(by_warp + TEAMS * WARPS * TILE_HEADS * PITCH);
  Ring ring(&fresh + 1, stage_count);
  pdl_release();
  const int entries = load_fresh(count);
  if (blockIdx.x >= entries * PARTS) {
    if (blockIdx.x == 0) pdl_wait();
    return;
  }
  ring.init(1, TEAMS * WARPS);
  if (warp_index() == TEAMS * WARPS)
    return walk<PARTS>(list, entries, [&](const Work work, int part) {
      const int* pages = page_table + (size_t)work.row * pages_per_row;
      if (!work.empty()) load_pages(work, part / SHARES, ring, stages, keys, values, pages);
    });

  walk<PARTS>(list, entries, [&](const Work work, int part) {
    if (work.empty()) return pdl_wait();
    const int kv_head = part / SHARES, first_head = part * GROUP;
    const int splits = work.splits(), mine = work.end_split - work.first_split;
    float* stored = partials + ((size_t)work.first_partial * HEADS + first_head) * PITCH;
    const int page = page_table[(size_t)work.row * pages_per_row + work.position / PAGE_TOKENS];
    const size_t own = cache_index(page, kv_head, work.position % PAGE_TOKENS);
    for (int first = 0; first < GROUP + 2; first += THREADS / LANES) {
      const int i = first + threadIdx.x / LANES;
      const int head = i < GROUP ? first_head + i : HEADS + (i > GROUP) * KV_HEADS + kv_head;
      const RotatedHead rotated(rope, work.token, work.position, head);
      if (i < GROUP) {
        rotated.store_query(fresh.queries[i]);
      } else if (i < GROUP + 2) {
        rotated.store_cached(rope, rotated.is_value() ? fresh.value : fresh.key);
        if (work.end_split == splits && part % SHARES == 0)
          rotated.store_cached(rope, (rotated.is_value() ? values : keys) + own);
      }
    }
    sync_first<THREADS>();
    uint4 held[HEAD_TILES][HEAD_DIM / 32];
#pragma unroll
    for (int i = 0; i < HOLD_QUERIES * HEAD_TILES * HEAD_DIM / 32; i++)
      held[i % HEAD_TILES][i / HEAD_TILES] = fresh.operands(i % HEAD_TILES, i / HEAD_TILES);

    Partial result[PASSES];
    for_my_outputs([&](int pass, int, int) { result[pass] = Partial::none(); });
    for (int split = work.first_split; split < work.end_split; split++) {
      auto merge = [&](int tile) {
        for_my_outputs([&](int pass, int head, int dimension) {
          if (HEAD_TILES > 1 && head / 8 != tile) return;
          Partial merged = Partial::none();
#pragma unroll
          for (int warp = 0; warp < WARPS; warp++) {
            const int owner = (TEAMS > 1 ? head / 8 * WARPS : 0) + warp;
            const float* from = by_warp + (owner * TILE_HEADS + head % 8) * PITCH;
            const float4 a = *(const float4*)(from + dimension),
                         b = *(const float4*)(from + dimension + 4);
            merged.fold(
                {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, from[HEAD_DIM], from[HEAD_DIM + 1]});
          }
          if (mine == splits) return result[pass].fold(merged);
          float* to = stored + (split * HEADS + head) * PITCH;
          store_floats<8>(to + dimension, merged.sums);
          if (dimension == 0) to[HEAD_DIM] = merged.top, to[HEAD_DIM + 1] = merged.total;
        });
      };
      attend_split(by_warp + threadIdx.x / 32 * TILE_HEADS * PITCH, held, ring, stages, fresh,
                   split * work.split_tokens, work.end_of(split), work.position, scale * LOG2_E,
                   merge);
    }

    int* arrived = arrivals + work.first_partial * PARTS + part;
    if (mine < splits && !arrive_last<THREADS>(arrived, mine, splits)) return;
    for_my_outputs([&](int pass, int head, int dimension) {
      const uint4 gates = load_gate(qkv, work.token, first_head + head, dimension / 8);
      if (mine < splits) fold_stored(result[pass], stored + head * PITCH, dimension, splits);
      const float factor = value_scale * fast_reciprocal(result[pass].total);
#pragma unroll
      for (int i = 0; i < 8; i++) result[pass].sums[i] *= factor;
      *(uint4*)(out + ((size_t)work.token * HEADS + first_head + head) * HEAD_DIM + dimension) =
          apply_gate(pack_bf16x8(result[pass].sums), gates);
    });
  });
}
