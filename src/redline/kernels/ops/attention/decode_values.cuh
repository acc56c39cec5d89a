// The value warps of decode.cu. Each adds up its own dimensions of the weighted values for all of
// an item's tokens, so a value is read and widened once.
#pragma once
#include "decode_block.cuh"

constexpr int COLUMNS = 4 * STRIPS;  // a warp's tiles of eight dimensions

// The B operands of half a page, for COUNT columns, by column and by tile of keys.
template <int COUNT>
struct Values {
  u32 operands[COUNT][4];

  // Keys past `last` repeat it. They get no weight, but their own rows could hold a NaN. Returns a
  // word for release_after.
  DEVICE u32 load(const u8* columns, int half, int last) {
    const int lane = threadIdx.x % 32;
    const u8* row = columns + row_offset(min(key_in(4 * half + lane / 8, lane % 8), last));
    u32 any = 0;
#pragma unroll
    for (int column = 0; column < COUNT; column += 1 + FP8_CACHE) {
      load_matrices_transposed(operands[column], row + column * sizeof(Cached));
      any |= operands[column][0];
#if FP8_CACHE  // A word has two dimensions of two keys. Even and odd dimensions each make a column.
#pragma unroll
      for (int tile = 0; tile < 4; tile++) {
        e4m3x4_to_fp16x2(operands[column][tile], operands[column + 1][tile],
                         __byte_perm(operands[column][tile], 0, 0x3120));
      }
#endif
    }
    return any;
  }

  // Adds the weighted values to COUNT columns of sums.
  DEVICE void add_to(float (*sums)[4], const Weights& weights, int half) const {
#pragma unroll
    for (int slice = 0; slice < 2; slice++) {
      const uint4 v = weights.operands[2 * half + slice][threadIdx.x % 32];
      const u32 a[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int column = 0; column < COUNT; column++)
        multiply(sums[column], a, operands[column][2 * slice], operands[column][2 * slice + 1]);
    }
  }
};

// One token's sums over the current split, for this warp's dimensions.
struct Sums {
  float split[COLUMNS][4];

  DEVICE void rescale(const float* kept) {
#pragma unroll
    for (int i = 0; i < 4 * COLUMNS; i++)
      if (i % 4 / 2 < OCTETS) split[i / 4][i % 4] *= kept[i % 4 / 2];
  }

  // The split's result for a head, as this lane's `i`th stored word.
  DEVICE u32 word(int octet, int i) const {
    if (FP8_CACHE)
      return to_bf16x2(split[i & ~1][2 * octet + i % 2], split[i | 1][2 * octet + i % 2]);
    return to_bf16x2(split[i][2 * octet], split[i][2 * octet + 1]);
  }
};

// The same over the earlier splits: by octet, the dimensions of two words at a time.
typedef float4 Merged[OCTETS][COLUMNS / 2];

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
  const int last = item.last - first, warp = threadIdx.x / 32 - SCORE_WARPS;
  const u8* columns = pipeline.value_stage() + warp * COLUMNS * sizeof(Cached);
  float kept[TOKENS][2];
  bool rescales = false;  // late in a split, few pages have a new largest score
#pragma unroll
  for (int i = 0; i < TOKENS * OCTETS; i++) {
    const Weights& own = weights[min(i / OCTETS, item.tokens - 1)];
    kept[i / OCTETS][i % OCTETS] = own.factors[i % OCTETS * 8 + threadIdx.x % 32 / 4].kept;
    rescales |= kept[i / OCTETS][i % OCTETS] != 1.f;
  }
  if (TOKENS == 1 || __any_sync(ALL_LANES, rescales)) {
#pragma unroll
    for (int member = 0; member < TOKENS; member++) sums[member].rescale(kept[member]);
  }
  pipeline.values.wait_full();
  u32 read = 0;
  if (TOKENS == 1) {
    Values<4> values;  // one strip at a time saves registers
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; i++) {
      const int half = i / STRIPS, column = i % STRIPS * 4;
      read |= values.load(columns + column * sizeof(Cached), half, last);
      values.add_to(sums[0].split + column, weights[0], half);
    }
  } else if (item.tokens == TOKENS && last >= PAGE_TOKENS - 1) {
    Values<COLUMNS> values;  // the common case has no branch between its mmas
#pragma unroll
    for (int half = 0; half < 2; half++) {
      read |= values.load(columns, half, PAGE_TOKENS - 1);
#pragma unroll
      for (int member = 0; member < TOKENS; member++)
        values.add_to(sums[member].split, weights[member], half);
    }
  } else {
    Values<COLUMNS> values;
#pragma unroll 1
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int member = 0; member < TOKENS; member++) {
        if (member >= item.tokens || last + member < 0) continue;
        if (member == 0 || last < PAGE_TOKENS - 1)
          read |= values.load(columns, half, last + member);
        values.add_to(sums[member].split, weights[member], half);
      }
  }
  pipeline.values.release_after(read), pipeline.values.advance();
}

DEVICE void merge_split(Merged& merged, const Sums& sums, const Weights& weights, bool is_first) {
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const Merge merge = weights.factors[8 * octet + threadIdx.x % 32 / 4].merge;
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) {
      float4 four = is_first ? float4{} : merged[octet][i];
      merge.add_pair(four.x, four.y, sums.word(octet, 2 * i));
      merge.add_pair(four.z, four.w, sums.word(octet, 2 * i + 1));
      merged[octet][i] = four;
    }
  }
}

DEVICE void store_split(const Partials& partials, const Sums& sums, const Item& item, int member,
                        int split) {
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    u32* mine = partials.sums + item.stored_head(member, split, octet) * PAIRS + first_word();
#pragma unroll
    for (int i = 0; i < COLUMNS; i += 4)
      if (has_head(octet))
        *(uint4*)(mine + word_offset(i)) =
            make_uint4(sums.word(octet, i), sums.word(octet, i + 1), sums.word(octet, i + 2),
                       sums.word(octet, i + 3));
  }
}

DEVICE void write_output(u32* out, const Merged& merged, const Weights& weights, const Gates& gates,
                         const Item& item, int member) {
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const float factor = weights.factors[8 * octet + threadIdx.x % 32 / 4].output;
    const size_t head = (size_t)(item.token + member) * HEADS + item.head(octet);
    u32* mine = out + head * PAIRS + pair_of_word(first_word());
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) {
      const float4 four = merged[octet][i / 2];
      const u32 pair = output_pair(i % 2 ? four.z : four.x, i % 2 ? four.w : four.y, factor,
                                   gates.pairs[octet][i]);
      if (has_head(octet)) mine[pair_of_word(word_offset(i))] = pair;
    }
  }
}

DEVICE void sum_item(Pipeline& pipeline, const Item& item, const Arguments& arguments) {
  Sums sums[TOKENS] = {};
  // Four tokens' merged sums of two strips would take the registers that the mmas need. They are
  // used once in a split, so an index that the compiler cannot know keeps them in local memory.
  Merged all_merged[TOKENS];
  Merged* merged = all_merged + (TOKENS * STRIPS > 4 ? pipeline.unseen_zero() : 0);
  Gates gates[TOKENS];  // only one token's are loaded early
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
      for (int member = 0; member < TOKENS; member++) {
        if (TOKENS > 1 && (member >= item.tokens || end - item.split_size > item.last + member))
          continue;  // the token has no key in this split
        if (item.has_all_splits())
          merge_split(merged[member], sums[member], weights[member], split == 0);
        else
          store_split(arguments.partials, sums[member], item, member, split);
        sums[member] = {};
      }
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
        write_output(arguments.out, merged[member], weights[member], gates[member], item, member);
  }
  warp_arrive(pipeline.weights.empty()), pipeline.weights.advance();
}
