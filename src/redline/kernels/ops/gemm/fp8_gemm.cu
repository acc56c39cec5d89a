// y = x Wᵀ for FP8 weights in a step with prompt tokens. It serves dense layers and experts.
//
// Prompt tokens come quantized (activations.cuh), and are multiplied in FP8. The tensor cores keep
// few bits of an FP8 sum, so every 128 columns are summed apart, scaled, and added to an fp32
// accumulator in ascending order. Generated tokens come in bf16, and get the bits that gemm.cu
// gives them. Both kinds run in one launch, so that the weights are read from memory once.
//
//   FORMAT, OUTPUT, LIMITED, WGMMA  as in gemm.cu
//   TILES      1 or 2: an item has 128 rows of weights for each
//   STAGES     in the ring
//   ROUTED     whether the weights are experts, whose groups come from route.cu
//   QUANTIZES  whether the prompt tokens' output is quantized too, for the next GEMM
#include "fp8_few.cuh"
#include "fp8_many.cuh"
#include "ptx_tma.cuh"

constexpr int LOADERS = 3;
static_assert(!QUANTIZES || (OUTPUT == GATED && BLOCK_TILES * 8 == SCALE_COLUMNS),
              "no whole group");

// A dense GEMM's tokens are three ranges: replayed, prompt and decoded. Each is cut into groups.
struct Ranges {
  int count, prompt_start, prompt_end;

  DEVICE int prompt_groups() const { return divide_up(prompt_end - prompt_start, GROUP); }
  DEVICE int replayed_groups() const { return divide_up(prompt_start, TOKENS); }
  DEVICE int groups() const {
    return prompt_groups() + replayed_groups() + divide_up(count - prompt_end, TOKENS);
  }

  DEVICE Item item(const Problem& p, u32 index) const {
    const uint2 place = in_bands(index, groups(), p.row_blocks());
    const int group = place.x, block = place.y;
    const int other = group - prompt_groups(), decoded = other - replayed_groups();
    const int first = other < 0     ? prompt_start + group * GROUP
                      : decoded < 0 ? other * TOKENS
                                    : prompt_end + decoded * TOKENS;
    const int end = other < 0 ? prompt_end : decoded < 0 ? prompt_start : count;
    const int slice = block % p.slices, tile = block / p.slices * BLOCK_TILES;
    const int tokens = min(other < 0 ? GROUP : TOKENS, end - first);
    return {0, 0, tokens, first * p.slices + slice, tile, slice, other < 0};
  }
};

DEVICE void load_weights(const Problem& p, const TensorMap& map, Queue& queue, Ring ring,
                         u8* stages, Scales* scales, bool keep_in_l2) {
  const u64 policy = keep_in_l2 ? normal_policy() : streaming_policy();
  const int lane = threadIdx.x % 32, scale_blocks = p.k * p.k_splits / BLOCK_K;
  auto load = [&](const Item& item, auto nearly_done) {
    const int first = item.expert * p.tiles + item.tile, skipped = item.k_split * p.k;
    const u32* tile_scales = p.scales + (size_t)(first + lane) * scale_blocks + skipped / BLOCK_K;
    for (int column = 0; column < p.k; column += BLOCK_K, ring.advance()) {
      if (column == max(0, p.k - 2 * BLOCK_K)) nearly_done();
      ring.wait_empty();
      if (elect_one()) {
        barrier_expect(ring.full(), PIECES * SLAB_BYTES);
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++)
          copy_box(stages + ring.stage * STAGE_BYTES + X_BYTES + piece * SLAB_BYTES, &map,
                   ((skipped + column) / 32 + piece) * (PIECE_BYTES / 4), first, ring.full(),
                   policy);
      }
      __syncwarp();
      if (FORMAT == FP8 && lane < min(BLOCK_TILES, p.tiles - item.tile))
        copy_async_4(scales[ring.stage].tiles + lane, tile_scales + column / BLOCK_K);
      barrier_arrive_after_copies(ring.full());
    }
  };
  Lookup next;
  if constexpr (ROUTED) {
    auto look_up = [&](int i) { next.locate(p, i), next.fetch(); };
    look_up(blockIdx.x);
    auto item_at = [&](int) {
      Item item = next.of_expert(p);
      item.is_prompt = item.expert & PROMPT_GROUP, item.joined = item.expert / JOINED_TOKEN;
      item.expert %= PROMPT_GROUP;
      return item;
    };
    queue.deal(p, next.field(4) * p.row_blocks(), look_up, item_at, load);
  } else {
    const Ranges ranges = {load_fresh(p.count), load_fresh(p.count + 1), load_fresh(p.count + 2)};
    auto item_at = [&](int i) { return ranges.item(p, i); };
    queue.deal(p, ranges.groups() * p.row_blocks(), [](int) {}, item_at, load);
  }
}

// The warps that copy tokens into the ring. Eight lanes copy a line, unless the copy engine can
// take a box of a dense GEMM's rows.
DEVICE void load_tokens(const Problem& p, const u8* quantized, const TensorMap& map, Queue& queue,
                        Ring ring, u8* stages, Scales* scales, int capacity, int thread) {
  constexpr int THREADS = LOADERS * 32, LINES = THREADS / 8, PASSES = (GROUP + LINES - 1) / LINES;
  queue.consume([&](const Item& item) {
    const Item prompts = item.is_prompt ? item : joined_prompts(item, capacity);
    const int first_line = item.is_prompt ? 0 : JOINED_TOKENS,
              generated = item.is_prompt ? 0 : item.tokens;
    // The offset of a token's row, in 16-byte chunks. A token that is not wanted gets the item's
    // first.
    auto row_of = [&](bool is_prompt, bool wanted, int token) -> u32 {
      const int slot = is_prompt ? prompts.first_slot + token : item.first_slot + wanted * token;
      const int row =
          is_prompt ? prompts.first_row + token * p.slices : item.first_row + token * p.slices;
      return (ROUTED && OUTPUT == GATED ? (u32)load_fresh(p.slots + slot) / p.choices : row) *
             (p.k / 8);
    };
    u32 first = thread / 8, prompt_passes = 0, generated_passes = 0, chunks[PASSES], scale_rows[2];
    pin(first);  // otherwise the compiler keeps each pass's line in a register
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const u32 line = first + pass * LINES;
      const bool is_prompt = line - first_line < (u32)prompts.tokens;
      const bool is_generated = line < GROUP && line % TOKENS < generated;
      chunks[pass] =
          row_of(is_prompt, is_generated, is_prompt ? line - first_line : line % TOKENS) +
          (is_prompt ? 0 : line / TOKENS * 8) + thread % 8;
      prompt_passes |= is_prompt << pass, generated_passes |= is_generated << pass;
    }
#pragma unroll
    for (int i = 0; i < 2; i++)
      scale_rows[i] =
          row_of(thread + i * THREADS < prompts.tokens, false, thread + i * THREADS) + p.k / 16;
    const bool boxed = !ROUTED && prompts.tokens > FEW_TOKENS;
    const int box_row = item.first_row / p.slices;
    pdl_wait();  // this wait covers the writes of y, which all need these tokens
    for (int step = 0; step < p.k / BLOCK_K; step++, ring.advance()) {
      u8* to = stages + ring.stage * STAGE_BYTES;
      auto copy_lines = [&](u32 passes, const uint4* from) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
          // Two passes are a multiple of the swizzle's period.
          const int at = swizzled<GROUP>(first + pass % 2 * LINES, thread % 8);
          pin(chunks[pass]);  // otherwise the compiler keeps a 64-bit pointer for each pass
          if (passes >> pass & 1)
            copy_async_16(to + at + pass / 2 * 2 * LINES * 128, from + chunks[pass]);
        }
      };
      ring.wait_empty();
      if (!ROUTED && warp_index() == WARPS + 1 && elect_one()) {
        barrier_expect(ring.full(), boxed * X_BYTES);
        if (boxed) copy_box(to, &map, item.k_split * p.k / 2 + 32 * step, box_row, ring.full());
      }
      if (prompts.tokens && !boxed) copy_lines(prompt_passes, (const uint4*)quantized + 8 * step);
      if (generated) copy_lines(generated_passes, (const uint4*)p.x + 16 * step);
#pragma unroll
      for (int i = 0; i < 2; i++)
        if (thread + i * THREADS < prompts.tokens)
          copy_async_4(scales[ring.stage].tokens + thread + i * THREADS,
                       (const float*)((const uint4*)quantized + scale_rows[i]) + step);
      barrier_arrive_after_copies(ring.full());
    }
  });
}

// `x` has the generated tokens' rows and `quantized` the prompt tokens'; they may be one tensor. A
// dense GEMM's `count` has the prompt tokens' range. The
// experts' `capacity` is that of route.cu. The other arguments are those of `Problem`.
KERNEL((WARPS + 1 + LOADERS) * 32, 1)
fp8_gemm(GRID_CONSTANT TensorMap weights, GRID_CONSTANT TensorMap tokens, const u32* weight_scales,
         const u16* x, const u8* quantized, void* y, const int* count, const uint4* groups,
         const int* slots, u32* item_counter, int tiles, int k, int choices, int slices,
         int capacity, int keep_in_l2, float limit) {
  DYNAMIC_SHARED(stages);
  if (ROUTED)
    slices = 1;
  else
    groups = nullptr;
  const Problem p = {nullptr,      weight_scales, x, y,       count,  groups, slots, nullptr,
                     item_counter, tiles,         k, choices, slices, slices, k,     limit};
  Scales* scales = (Scales*)(stages + STAGES * STAGE_BYTES);
  Magnitudes& magnitudes = *(Magnitudes*)(scales + STAGES);
  Ring ring((u8*)&magnitudes + QUANTIZES * sizeof(Magnitudes), STAGES);
  Queue& queue = *(Queue*)(ring.barriers + 2 * STAGES);
  const int warp = warp_index();
  Ring(queue.barriers, QUEUED).prepare(1, WARPS + LOADERS);
  ring.init(1 + 32 + !ROUTED + LOADERS * 32, WARPS);

  if (warp >= WARPS) {
    if constexpr (WGMMA || IS_SM12) shrink_registers<56>();
    // The experts' first GEMM releases only after its wait, so their second may read the groups,
    // and stream its weights, at once.
    if (p.gathers()) pdl_wait(), pdl_release();
    if (warp == WARPS)
      load_weights(p, weights, queue, ring, stages, scales, keep_in_l2);
    else
      load_tokens(p, quantized, tokens, queue, ring, stages, scales, capacity,
                  threadIdx.x - (WARPS + 1) * 32);
  } else {
    if constexpr (WGMMA || IS_SM12) grow_registers<224>();
    auto stage_of = [&] {
      return Stage{stages + ring.stage * STAGE_BYTES, scales + ring.stage, warp};
    };
    queue.consume([&](const Item& item) {
      if (ROUTED && item.joined)
        multiply_joined<16>(p, item, joined_prompts(item, capacity), warp, ring, magnitudes,
                            stage_of);
      else if (!item.is_prompt)
        multiply<TOKEN_STEP>(p, item, warp, ring, nullptr, stage_of);
      else if (item.tokens <= FEW_TOKENS)
        multiply_few<16>(p, item, warp, ring, magnitudes, stage_of);
      else
        multiply_many(p, item, warp, ring, stage_of);
    });
    // Any other next kernel starts only now, so even an overlapped GEMM may reuse the memory of
    // `quantized`.
    pdl_wait(), pdl_release();
  }
}
