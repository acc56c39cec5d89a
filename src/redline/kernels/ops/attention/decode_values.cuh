// The value warps of decode.cu. Each adds up its own dimensions of the weighted values.
#pragma once
#include "decode_block.cuh"

constexpr int COLUMNS = 4 * STRIPS;  // a warp's tiles of eight dimensions

// Adds half a page's weighted values to four columns of sums. Keys past `last` repeat it: they get
// no weight, but their own rows could hold a NaN. Returns a word for release_after.
DEVICE u32 add_strip(float (*sums)[4], const u8* columns, const Weights& weights, int half,
                     int last) {
  const int lane = threadIdx.x % 32;
  const u8* row = columns + row_offset(min(key_in(4 * half + lane / 8, lane % 8), last));
  u32 values[4][4], any = 0;  // the B operands, by column and by tile of keys
#pragma unroll
  for (int column = 0; column < 4; column += 1 + FP8_CACHE) {
    load_matrices_transposed(values[column], row + column * sizeof(Cached));
    any |= values[column][0];
#if FP8_CACHE  // A word has two dimensions of two keys.
#pragma unroll
    for (int tile = 0; tile < 4; tile++) {
      e4m3x4_to_fp16x2(values[column][tile], values[column + 1][tile],
                       __byte_perm(values[column][tile], 0, 0x3120));
    }
#endif
  }
#pragma unroll
  for (int slice = 0; slice < 2; slice++) {
    const uint4 v = weights.operands[2 * half + slice][lane];
    const u32 a[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int column = 0; column < 4; column++)
      multiply(sums[column], a, values[column][2 * slice], values[column][2 * slice + 1]);
  }
  return any;
}

DEVICE const Weights::Factors& my_factors(const Weights& weights, int octet) {
  return weights.factors[8 * octet + threadIdx.x % 32 / 4];
}

DEVICE void add_page(Sums<COLUMNS>& sums, Pipeline& pipeline, const Weights& weights, int last) {
  const int warp = threadIdx.x / 32 - SCORE_WARPS;
  const u8* columns = pipeline.value_stage() + warp * COLUMNS * sizeof(Cached);
  const float kept[2] = {my_factors(weights, 0).kept, my_factors(weights, OCTETS - 1).kept};
  sums.rescale(kept);
  pipeline.values.wait_full();
  u32 read = 0;
#pragma unroll
  for (int i = 0; i < 2 * STRIPS; i++) {
    const int half = i / STRIPS, column = i % STRIPS * 4;
    read |= add_strip(sums.split + column, columns + column * sizeof(Cached), weights, half, last);
  }
  pipeline.values.release_after(read), pipeline.values.advance();
}

DEVICE void sum_item(Pipeline& pipeline, const Item& item, const Arguments& arguments) {
  const int first_word = (threadIdx.x / 32 - SCORE_WARPS) * STRIPS * 16 + threadIdx.x % 4 * 4;
  const int first_pair = pair_of_word(first_word);
  Sums<COLUMNS> sums = {};
  MergedSums<COLUMNS> merged[OCTETS];
  u32 gates[OCTETS][COLUMNS];
  pdl_wait();
#pragma unroll
  for (int octet = 0; octet < OCTETS && item.has_all_splits(); octet++) {
    const u32* pairs = gate_pairs(arguments.rope.qkv, item.token, item.head(octet));
    load_gates<COLUMNS>(gates[octet], pairs + first_pair);
  }
  const Weights* weights;
#pragma unroll 1
  for (int first = item.begin, split = item.first_split, end = first + item.split_size;;) {
    pipeline.weights.wait_full();
    weights = pipeline.shared.weights + pipeline.weights.stage;
    add_page(sums, pipeline, *weights, item.last - first);
    first += PAGE_TOKENS;
    if (first >= min(end, item.end)) {
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
        u32* stored = arguments.partials.sums + item.stored_head(split, octet) * PAIRS;
        if (item.has_all_splits())
          merged[octet].add(sums, octet, my_factors(*weights, octet).merge, split == 0);
        else
          sums.store(stored + first_word, octet);
      }
      sums = {}, split++, end += item.split_size;
    }
    if (first >= item.end) break;
    warp_arrive(pipeline.weights.empty()), pipeline.weights.advance();
  }
#pragma unroll
  for (int octet = 0; octet < OCTETS && item.has_all_splits(); octet++) {
    u32* out = arguments.out + ((size_t)item.token * HEADS + item.head(octet)) * PAIRS;
    merged[octet].write(out + first_pair, octet, my_factors(*weights, octet).output, gates[octet]);
  }
  warp_arrive(pipeline.weights.empty()), pipeline.weights.advance();
}
