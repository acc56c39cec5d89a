// The four score warps of decode.cu, which turn keys into softmax weights. Each holds the token's
// queries in registers, and scores one slice of 16 keys in each page.
#pragma once
#include "decode_block.cuh"

constexpr int SCORE_THREADS = SCORE_WARPS * 32;

// The A operands for one token's query heads.
struct Queries {
  u32 operands[HEAD_DIM / 16][4];

  // `head_of(octet)` gives the address of this lane's head, and `read` loads from there. With an
  // FP8 cache, a lane has four adjacent dimensions of each 16, as it has of a key. `zero` must be a
  // 0 that the compiler cannot see. Otherwise it would leave the words where the loads put them,
  // and move them into the mmas' order again for every page.
  template <typename Address, typename Read>
  DEVICE void load(Address head_of, Read read, u32 zero) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const u32* mine = (const u32*)head_of(octet) + (threadIdx.x % 4 << FP8_CACHE);
#pragma unroll
      for (int k = 0; k < HEAD_DIM / 16; k++) {
        const uint2 v = FP8_CACHE ? read((const uint2*)(mine + 8 * k))
                                  : make_uint2(read(mine + 8 * k), read(mine + 8 * k + 4));
        operands[k][octet] = query_operands(v.x), operands[k][2 + octet] = query_operands(v.y);
        if (OCTETS == 1) operands[k][1] = v.x & zero, operands[k][3] = v.y & zero;
      }
    }
  }

  // Multiplies by two adjacent tiles of keys. `mine` is this lane's row of the first tile.
  DEVICE void score(float (*scores)[4], const u8* mine) const {
#pragma unroll
    for (int c = 0; c < ROW_BYTES / 64; c++) {
      u32 words[2][4];
#pragma unroll
      for (int tile = 0; tile < 2; tile++)
        load_matrices(words[tile], mine + tile * ROW_BYTES + 64 * c);
#pragma unroll
      for (int i = 0; i < 2 << FP8_CACHE; i++)
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
          u32 low = words[tile][2 * i % 4], high = words[tile][2 * i % 4 + 1];
          if (FP8_CACHE) e4m3x4_to_fp16x2(low, high, words[tile][i]);
          multiply(scores[tile], operands[(2 << FP8_CACHE) * c + i], low, high);
        }
    }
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

DEVICE void score_item(Pipeline& pipeline, const Item& item, const Arguments& arguments) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const bool writes_factors = warp == 0 && lane % 4 == 0;
  Exchange& shared = pipeline.shared;
  Queries queries;
  const u32 zero = pipeline.unseen_zero();
#if FUSED_ROPE
  rotate_queries(shared, item, arguments);
  queries.load([&](int octet) { return shared.queries[my_head(octet)]; },
               [](auto* words) { return *words; }, zero);
#else
  const uint4* heads = arguments.queries + (size_t)item.token * HEADS * CHUNKS;
  pdl_wait();
  queries.load([&](int octet) { return heads + item.head(octet) * CHUNKS; },
               [](auto* words) { return load_fresh(words); }, zero);
#endif
  const int my_bytes = row_offset(key_in(2 * warp, lane % 8)) + lane / 8 * 16;
  MergedSoftmax merged[OCTETS];

#pragma unroll 1
  for (int first = item.begin, split = item.first_split; first < item.end; split++) {
    SplitSoftmax<1> softmax;
#pragma unroll 1
    for (const int end = min(item.end, first + item.split_size); first < end;
         first += PAGE_TOKENS) {
      float scores[2][4] = {};
      pipeline.keys.wait_full();
      queries.score(scores, pipeline.key_stage() + my_bytes);
      pipeline.keys.release_after(depend_on_sums<2>(scores[0]));
      pipeline.keys.advance();
      softmax.mask(scores, item.last - first);

      u32 a[1][4] = {};
      softmax.weigh(a, scores, shared.tops[pipeline.weights.stage], arguments.scale);
      Weights::Factors factors[2] = {{softmax.kept[0]}, {softmax.kept[OCTETS - 1]}};
      if (first + PAGE_TOKENS >= end) {
        float total[2];
        softmax.finish(total, shared.totals);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
          const float top = softmax.top[octet];
          if (item.has_all_splits()) {
            factors[octet].merge = merged[octet].add(top, total[octet]);
            factors[octet].output = output_factor(merged[octet].total, arguments.value_scale);
          } else if (writes_factors && has_head(octet)) {
            arguments.partials.stats[item.stored_head(split, octet)] =
                make_uint2(__float_as_uint(top), __float_as_uint(total[octet]));
          }
        }
      }

      pipeline.weights.wait_empty();
      Weights& weights = shared.weights[pipeline.weights.stage];
      weights.operands[warp][lane] = make_uint4(a[0][0], a[0][1], a[0][2], a[0][3]);
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++)
        if (writes_factors) weights.factors[8 * octet + lane / 4] = factors[octet];
      warp_arrive(pipeline.weights.full()), pipeline.weights.advance();
    }
  }
}
