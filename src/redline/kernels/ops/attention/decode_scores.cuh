// The four score warps of decode.cu, which turn keys into softmax weights.
//
// A page is four slices of 16 keys. A warp holds one token's queries in registers, and scores
// SLICES slices for it: one if the item has one token, two if it has two, and otherwise all four.
// That changes no bit. A maximum is exact in any order, and each slice has its own total weight.
#pragma once
#include "decode_block.cuh"

constexpr int SCORE_THREADS = SCORE_WARPS * 32;
// Weights are scaled by 2 to this power, so that fewer are subnormal in fp16.
constexpr float HEADROOM = FP8_CACHE ? 10.f : 0.f;

// The A operands for one token's query heads. Lane t takes every fourth 16 bytes of a key, and the
// same dimensions of the queries.
struct Queries {
  u32 operands[HEAD_DIM / 16][4];

  // `head_of(octet)` gives the address of this lane's head, and `read` loads a chunk. `zero` must
  // be a 0 that the compiler cannot see. Otherwise it would leave the words where the loads put
  // them, and move them into the mmas' order again for every page.
  template <typename Address, typename Read>
  DEVICE void load(Address head_of, Read read, u32 zero) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const uint4* mine = head_of(octet) + (threadIdx.x % 4 << FP8_CACHE);
#pragma unroll
      for (int u = 0; u < HEAD_DIM / 32; u++) {
        const uint4 v = read(mine + (FP8_CACHE ? u / 2 * 8 + u % 2 : 4 * u));
        const u32 words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
          u32* pair = operands[2 * u + i / 2] + i % 2 * 2;
          pair[octet] =
              FP8_CACHE ? to_fp16x2(low_bf16(words[i]), high_bf16(words[i])) : words[i] | zero;
          if (OCTETS == 1) pair[1] = words[i] & zero;
        }
      }
    }
  }

  // Multiplies by adjacent tiles of keys. `mine` is this lane's first bytes of the first tile.
  template <int TILES>
  DEVICE void score(float (*scores)[4], const u8* mine) const {
    float sums[TILES][2][4] = {};  // each tile's sum is two short chains, for latency
#pragma unroll
    for (int c = 0; c < ROW_BYTES / 64; c++) {
      __align__(16) u32 words[TILES][4];
#pragma unroll
      for (int tile = 0; tile < TILES; tile++)
        *(uint4*)words[tile] = *(const uint4*)(mine + tile * ROW_BYTES + 64 * c);
#pragma unroll
      for (int i = 0; i < 2 << FP8_CACHE; i++)
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
          u32 low = words[tile][2 * i % 4], high = words[tile][2 * i % 4 + 1];
          if (FP8_CACHE) e4m3x4_to_fp16x2(low, high, words[tile][i]);
          multiply(sums[tile][i % 2], operands[(2 << FP8_CACHE) * c + i], low, high);
        }
    }
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++)
      scores[i / 4][i % 4] = sums[i / 4][0][i % 4] + sums[i / 4][1][i % 4];
  }
};

#if FUSED_ROPE
// Applies the norm and rope to the item's queries, and leaves them in shared memory.
DEVICE void rotate_queries(Exchange& shared, const Item& item, const Arguments& arguments) {
  constexpr int AT_ONCE = SCORE_THREADS / LANES, ROUNDS = (GROUP - 1) / AT_ONCE + 1;
  const int position = arguments.rope_position(item), mine = threadIdx.x / LANES;
  RotatedHead heads[ROUNDS];
  heads[0].load_constants(arguments.rope, position, 0, true);
  pdl_wait();
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    if (round) heads[round] = heads[0];
    heads[round].head = item.kv_head * GROUP + min(round * AT_ONCE + mine, GROUP - 1);
    heads[round].load(arguments.rope, item.token);
  }
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    heads[round].rotate(arguments.rope);
    const int head = round * AT_ONCE + mine;
    if (head < GROUP) heads[round].store_query(shared.queries[head]);
  }
  sync_first<SCORE_THREADS>();
}
#endif

// The online softmax of this warp's slices, over one split.
template <int SLICES>
struct Softmax {
  static constexpr int SHARERS = 4 / SLICES;  // the warps that have the same token
  float top[2] = {NO_SCORE, NO_SCORE}, totals[2][SLICES] = {}, kept[2];

  static DEVICE int first_sharer() { return threadIdx.x / 32 / SHARERS * SHARERS; }

  // Gives each of the token's warps what the others have for this lane's heads.
  static DEVICE void share(float (*by_warp)[16], const float* mine) {
    if constexpr (SHARERS > 1) {
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++)
        by_warp[threadIdx.x / 32][8 * octet + threadIdx.x % 32 / 4] = mine[octet];
      sync_first<SCORE_THREADS>();
    }
  }

  static DEVICE float shared_by(int sharer, const float (*by_warp)[16], int octet) {
    return by_warp[first_sharer() + sharer][8 * octet + threadIdx.x % 32 / 4];
  }

  // Turns a page's scores into weights, laid out as the A operands of the values' mmas.
  DEVICE void weigh(u32 (*weights)[4], const float (*scores)[4], float (*tops)[16], float scale) {
    float most[2];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      most[octet] = fmaxf(scores[0][2 * octet], scores[0][2 * octet + 1]);
#pragma unroll
      for (int tile = 1; tile < 2 * SLICES; tile++)
        most[octet] =
            fmaxf(most[octet], fmaxf(scores[tile][2 * octet], scores[tile][2 * octet + 1]));
      most[octet] = lanes_max<1, 4>(most[octet]);
    }
    share(tops, most);
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
      for (int sharer = 0; sharer < SHARERS; sharer++)
        if (SHARERS > 1) most[octet] = fmaxf(most[octet], shared_by(sharer, tops, octet));
      const float new_top = fmaxf(top[octet], fmaf(most[octet], scale, -HEADROOM));
      kept[octet] = fast_exp2(top[octet] - new_top), top[octet] = new_top;
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++) {
        float w[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
          w[i] = fast_exp2(fmaf(scores[2 * slice + i / 2][2 * octet + i % 2], scale, -new_top));
        weights[slice][octet] = to_operands(w[0], w[1]);
        weights[slice][2 + octet] = to_operands(w[2], w[3]);
        totals[octet][slice] =
            fmaf(totals[octet][slice], kept[octet], (w[0] + w[1]) + (w[2] + w[3]));
      }
    }
  }

  // The sum of COUNT numbers, as a balanced tree.
  template <int COUNT>
  static DEVICE float tree_sum(const float* v) {
    if constexpr (COUNT == 1)
      return v[0];
    else
      return tree_sum<COUNT / 2>(v) + tree_sum<COUNT / 2>(v + COUNT / 2);
  }

  // The split's total weights. The four slices are added in one tree, whichever warps have them.
  DEVICE void finish(float* total, float (*by_warp)[16]) const {
    float parts[4];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++)
        parts[slice] = lanes_sum<1, 4>(totals[octet][slice]);
      total[octet] = tree_sum<SLICES>(parts);
    }
    share(by_warp, total);
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
      for (int sharer = 0; sharer < SHARERS; sharer++)
        parts[sharer] = SHARERS > 1 ? shared_by(sharer, by_warp, octet) : total[octet];
      total[octet] = tree_sum<SHARERS>(parts);
    }
  }
};

template <int SLICES>
DEVICE void score_pages(Pipeline& pipeline, const Item& item, const Arguments& arguments) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_slice = warp * SLICES % 4;
  // With three tokens, the fourth warp repeats the third's work, and nothing reads its weights.
  const int place = SLICES == 1 ? 0 : warp * SLICES / 4, member = min(place, item.tokens - 1);
  const bool writes_factors = first_slice == 0 && lane % 4 == 0 && place == member;
  Exchange& shared = pipeline.shared;
  Queries queries;
  const u32 zero = pipeline.unseen_zero();
#if FUSED_ROPE
  rotate_queries(shared, item, arguments);
  queries.load([&](int octet) { return shared.queries[my_head(octet)]; },
               [](const uint4* chunk) { return *chunk; }, zero);
#else
  const uint4* heads = arguments.queries + (size_t)(item.token + member) * HEADS * CHUNKS;
  pdl_wait();
  queries.load([&](int octet) { return heads + item.head(octet) * CHUNKS; },
               [](const uint4* chunk) { return load_fresh(chunk); }, zero);
#endif
  const int my_bytes = row_offset(key_in(2 * first_slice, lane / 4)) + lane % 4 * 16;
  float merged_top[2] = {NO_SCORE, NO_SCORE}, merged_total[2] = {};

#pragma unroll 1
  for (int first = item.begin, split = item.first_split; first < item.end; split++) {
    Softmax<SLICES> softmax;
#pragma unroll 1
    for (const int end = min(item.end, first + item.split_size); first < end;
         first += PAGE_TOKENS) {
      float scores[2 * SLICES][4];
      pipeline.keys.wait_full();
      queries.score<2 * SLICES>(scores, pipeline.key_stage() + my_bytes);
      pipeline.keys.release_after(depend_on_sums<2 * SLICES>(scores[0]));
      pipeline.keys.advance();
      if (const int last = item.last + member - first; last < PAGE_TOKENS - 1) {
#pragma unroll
        for (int i = 0; i < 8 * SLICES; i++)
          if (key_in(2 * first_slice + i / 4, lane % 4 * 2 + i % 2) > last)
            scores[i / 4][i % 4] = minus_infinity();
      }

      u32 operands[SLICES][4] = {};
      softmax.weigh(operands, scores, shared.tops[pipeline.weights.stage], arguments.scale);
      Weights::Factors factors[2] = {{softmax.kept[0]}, {softmax.kept[OCTETS - 1]}};
      if (first + PAGE_TOKENS >= end) {
        float total[2];
        softmax.finish(total, shared.totals);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
          const float top = softmax.top[octet];
          if (item.has_all_splits()) {
            factors[octet].merge = Merge::of(merged_top[octet], top);
            factors[octet].merge.add(merged_total[octet], total[octet]);
            factors[octet].output = output_factor(merged_total[octet], arguments.value_scale);
            merged_top[octet] = fmaxf(merged_top[octet], top);
          } else if (writes_factors && has_head(octet)) {
            arguments.partials.stats[item.stored_head(member, split, octet)] =
                make_uint2(__float_as_uint(top), __float_as_uint(total[octet]));
          }
        }
      }

      pipeline.weights.wait_empty();
      Weights& weights = shared.weights[pipeline.weights.stage][place];
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++) {
        const u32* a = operands[slice];
        weights.operands[first_slice + slice][lane] = make_uint4(a[0], a[1], a[2], a[3]);
      }
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++)
        if (writes_factors) weights.factors[8 * octet + lane / 4] = factors[octet];
      warp_arrive(pipeline.weights.full()), pipeline.weights.advance();
    }
  }
}

DEVICE void score_item(Pipeline& pipeline, const Item& item, const Arguments& arguments) {
  if constexpr (TOKENS > 1) {
    if (item.tokens > 2) return score_pages<4>(pipeline, item, arguments);
    if (item.tokens > 1) return score_pages<2>(pipeline, item, arguments);
  }
  score_pages<1>(pipeline, item, arguments);
}
