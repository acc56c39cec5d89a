// The value warps of decode.cu. Each adds up its own dimensions of the weighted values for all of
// an item's tokens, so a value is read and widened once.
#pragma once
#include "decode_block.cuh"

constexpr int COLUMNS = 4 * STRIPS;  // a warp's tiles of eight dimensions

// The B operands of one strip of half a page, by column and by tile of keys.
struct Values {
  u32 operands[4][4];

  // Keys past `last` repeat it. They get no weight, but their own rows could hold a NaN. Returns a
  // word for release_after.
  DEVICE u32 load(const u8* strip, int half, int last) {
    const int lane = threadIdx.x % 32;
    const u8* row = strip + row_offset(min(key_in(4 * half + lane / 8, lane % 8), last));
    u32 any = 0;
#pragma unroll
    for (int column = 0; column < 4; column += 1 + FP8_CACHE) {
      load_matrices_transposed(operands[column], row + column * sizeof(Cached));
      any |= operands[column][0];
#if FP8_CACHE  // A word has two dimensions of two keys. Even and odd dimensions each make a column.
#pragma unroll
      for (int tile = 0; tile < 4; tile++) {
        const u32 by_dimension = __byte_perm(operands[column][tile], 0, 0x3120);
        operands[column][tile] = e4m3x2_to_fp16x2(by_dimension);
        operands[column + 1][tile] = e4m3x2_to_fp16x2(by_dimension >> 16);
      }
#endif
    }
    return any;
  }
};

// One token's sums, for this warp's dimensions.
struct Sums {
  float split[COLUMNS][4], merged[2][COLUMNS][2];

  DEVICE void rescale(const Weights& weights) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const float kept = weights.factors[8 * octet + threadIdx.x % 32 / 4].kept;
#pragma unroll
      for (int i = 0; i < 2 * COLUMNS; i++) split[i / 2][2 * octet + i % 2] *= kept;
    }
  }

  DEVICE void add(const Weights& weights, const Values& values, int half, int strip) {
#pragma unroll
    for (int slice = 0; slice < 2; slice++) {
      const uint4 v = weights.operands[2 * half + slice][threadIdx.x % 32];
      const u32 a[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int column = 0; column < 4; column++) {
        const u32* b = values.operands[column] + 2 * slice;
        multiply(split[4 * strip + column], a, b[0], b[1]);
      }
    }
  }

  // The split's result for a head, as this lane's `i`th stored word.
  DEVICE u32 word(int octet, int i) const {
    if (FP8_CACHE)
      return to_bf16x2(split[i & ~1][2 * octet + i % 2], split[i | 1][2 * octet + i % 2]);
    return to_bf16x2(split[i][2 * octet], split[i][2 * octet + 1]);
  }
};

// In a stored head, this lane's `i`th word lies `word_offset(i)` after its first.
DEVICE int first_word() {
  return (threadIdx.x / 32 - SCORE_WARPS) * STRIPS * 16 + threadIdx.x % 4 * 4;
}
DEVICE int word_offset(int i) { return i / 4 * 16 + i % 4; }

struct Gates {
  u32 pairs[2][COLUMNS];

  DEVICE void load(const u16* qkv, const Item& item, int member) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const u32* mine =
          gate_pairs(qkv, item.token + member, item.head(octet)) + pair_of_word(first_word());
#pragma unroll
      for (int i = 0; i < COLUMNS; i++)
        pairs[octet][i] = GATED ? load_fresh(mine + pair_of_word(word_offset(i))) : 0;
    }
  }
};

DEVICE void add_page(Sums* sums, Pipeline& pipeline, const Weights* weights, const Item& item,
                     int first) {
  constexpr int STRIP_BYTES = 4 * sizeof(Cached);
  const int last = item.last - first, warp = threadIdx.x / 32 - SCORE_WARPS;
  const u8* strips = pipeline.value_stage() + warp * STRIPS * STRIP_BYTES;
#pragma unroll
  for (int member = 0; member < TOKENS; member++)
    if (TOKENS == 1 || member < item.tokens) sums[member].rescale(weights[member]);
  pipeline.values.wait_full();
  Values values;
  u32 read = 0;
  if (TOKENS == 1 || (item.tokens == TOKENS && last >= PAGE_TOKENS - 1)) {
    // The common case has no branch between its mmas.
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; i++) {
      const int half = i / STRIPS, strip = i % STRIPS;
      read |= values.load(strips + strip * STRIP_BYTES, half, TOKENS == 1 ? last : PAGE_TOKENS - 1);
#pragma unroll
      for (int member = 0; member < TOKENS; member++)
        sums[member].add(weights[member], values, half, strip);
    }
  } else {
    static_assert(TOKENS == 1 || STRIPS == 1, "this branch takes one strip");
#pragma unroll 1
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int member = 0; member < TOKENS; member++) {
        if (member >= item.tokens || last + member < 0) continue;
        if (member == 0 || last < PAGE_TOKENS - 1) read |= values.load(strips, half, last + member);
        sums[member].add(weights[member], values, half, 0);
      }
  }
  pipeline.values.release_after(read), pipeline.values.advance();
}

// Merges a token's finished split with its earlier ones, or stores it, and starts the next.
DEVICE void finish_split(Sums& sums, const Weights& weights, const Item& item, int member,
                         int split, const Partials& partials) {
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    if (item.has_all_splits()) {
      const Merge merge = weights.factors[8 * octet + threadIdx.x % 32 / 4].merge;
#pragma unroll
      for (int i = 0; i < COLUMNS; i++) merge.add_pair(sums.merged[octet][i], sums.word(octet, i));
    } else if (has_head(octet)) {
      u32* mine = partials.sums + item.stored_head(member, split, octet) * PAIRS + first_word();
#pragma unroll
      for (int i = 0; i < COLUMNS; i += 4)
        *(uint4*)(mine + word_offset(i)) =
            make_uint4(sums.word(octet, i), sums.word(octet, i + 1), sums.word(octet, i + 2),
                       sums.word(octet, i + 3));
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * COLUMNS; i++) sums.split[i / 4][i % 4] = 0.f;
}

DEVICE void write_output(const Sums& sums, const Weights& weights, const Gates& gates,
                         const Item& item, int member, u32* out) {
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const float factor = weights.factors[8 * octet + threadIdx.x % 32 / 4].output;
    const size_t head = (size_t)(item.token + member) * HEADS + item.head(octet);
    u32* mine = out + head * PAIRS + pair_of_word(first_word());
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) {
      const u32 pair = output_pair(sums.merged[octet][i], factor, gates.pairs[octet][i]);
      if (has_head(octet)) mine[pair_of_word(word_offset(i))] = pair;
    }
  }
}

DEVICE void sum_item(Pipeline& pipeline, const Item& item, const Arguments& arguments) {
  Sums sums[TOKENS] = {};
  Gates gates[TOKENS];  // only one token's fit in the registers beside the sums
  pdl_wait();
  if (TOKENS == 1 && item.has_all_splits()) gates[0].load(arguments.rope.qkv, item, 0);
  const Weights* weights;
#pragma unroll 1
  for (int first = item.begin, split = item.first_split, end = first + item.split_size;;) {
    pipeline.weights.wait_full();
    weights = pipeline.shared.weights[pipeline.weights.stage];
    add_page(sums, pipeline, weights, item, first);
    first += PAGE_TOKENS;
    if (first >= min(end, item.end)) {
#pragma unroll
      for (int member = 0; member < TOKENS; member++)
        if (member < item.tokens)
          finish_split(sums[member], weights[member], item, member, split, arguments.partials);
      split++, end += item.split_size;
    }
    if (first >= item.end) break;
    warp_arrive(pipeline.weights.empty()), pipeline.weights.advance();
  }
  if (item.has_all_splits()) {
    if constexpr (TOKENS > 1) {
#pragma unroll
      for (int member = 0; member < TOKENS; member++)
        gates[member].load(arguments.rope.qkv, item, min(member, item.tokens - 1));
    }
#pragma unroll
    for (int member = 0; member < TOKENS; member++)
      if (member < item.tokens)
        write_output(sums[member], weights[member], gates[member], item, member, arguments.out);
  }
  warp_arrive(pipeline.weights.empty()), pipeline.weights.advance();
}
