// y = x Wᵀ for FP8 weights in a step with prompt tokens. It serves dense layers and experts.
//
// Prompt tokens come quantized (activations.cuh), and are multiplied in FP8. The tensor cores keep
// few bits of an FP8 sum, so every 128 columns are summed apart, scaled, and added to an fp32
// accumulator in ascending order. Generated tokens come in bf16, and get the bits that gemm.cu
// gives them. Both kinds run in one launch, so that the weights are read from memory once.
//
// WARPS warps multiply. Of the four others, one looks up the block's next item, one streams the
// weights, and two copy the tokens.
//
//   FORMAT, OUTPUT, LIMITED, WGMMA, TILES  as in gemm.cu
//   WARPS      4 or 8
//   GROUP      the most prompt tokens in an item
//   DEPTH      blocks of 128 columns in a stage
//   STAGES     in the ring
//   ROUTED     whether the weights are experts, whose groups come from route.cu
//   QUANTIZES  whether the prompt tokens' output is quantized too, for the next GEMM
#include "fp8_few.cuh"
#include "ptx_tma.cuh"
#if WGMMA && GROUP == 128
#include "fp8_many.cuh"
#endif

constexpr int LOADERS = 2;
constexpr int LEAD = ROUTED ? 3 : 2;  // the next item is claimed so many stages before the end
// Small tiles keep few registers, so that the short kernels around them fit on the same SM.
constexpr bool SHIFT_REGISTERS = (WGMMA || IS_SM12) && WARPS == 8 && TILES * GROUP > 64;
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

// Where the tokens of the block's newest item are, as offsets of their rows in 16-byte chunks.
struct Sources {
  u32 prompts[GROUP], generated[TOKENS];
  // The loaders wait for `found`. They arrive at `wants_next` once they have read the offsets and
  // are near the item's end.
  u64 found, wants_next;

  template <int COUNT>
  static DEVICE void find_rows(u32* rows, const Problem& p, const Item& item, int tokens) {
#pragma unroll
    for (int i = 0; i * 32 < COUNT; i++) {
      const int token = min(i * 32 + (int)threadIdx.x % 32, tokens - 1);
      rows[i] = item.first_row + token * p.slices;
      if (p.gathers() && tokens) rows[i] = load_fresh(p.slots + item.first_slot + token);
    }
  }

  template <int COUNT>
  static DEVICE void store(u32* offsets, const u32* rows, const Problem& p) {
#pragma unroll
    for (int i = 0; i * 32 < COUNT; i++)
      if (const int token = i * 32 + threadIdx.x % 32; token < COUNT)
        offsets[token] = (p.gathers() ? rows[i] / p.choices : rows[i]) * (p.k / 8);
  }

  DEVICE void find(const Problem& p, const Item& item, int capacity) {
    const Item of_prompts = prompts_of(item, capacity);
    u32 prompt_rows[(GROUP + 31) / 32], generated_rows[(TOKENS + 31) / 32];
    find_rows<GROUP>(prompt_rows, p, of_prompts, of_prompts.tokens);
    find_rows<TOKENS>(generated_rows, p, item, generated_in(item));
    store<GROUP>(prompts, prompt_rows, p), store<TOKENS>(generated, generated_rows, p);
  }
};

// The warp that claims items. An expert's item takes three dependent reads of global memory to look
// up, which would empty the ring if a loader made them.
DEVICE void schedule(const Problem& p, Queue& queue, Sources& sources, int capacity) {
  int phase = 0;
  auto serve_loaders = [&](const Item& item, auto claim_next) {
    sources.find(p, item, capacity), warp_arrive(&sources.found);
    barrier_wait(&sources.wants_next, phase), phase ^= 1;
    claim_next();
  };
  if constexpr (ROUTED) {
    Lookup next;
    auto look_up = [&](int i) { next.locate(p, i), next.fetch(); };
    look_up(blockIdx.x);
    auto item_at = [&](int) {
      Item item = next.of_expert(p);
      item.is_prompt = item.expert & PROMPT_GROUP, item.joined = item.expert / JOINED_TOKEN;
      item.expert %= PROMPT_GROUP;
      return item;
    };
    queue.deal(p, next.field(4) * p.row_blocks(), look_up, item_at, serve_loaders);
  } else {
    const Ranges ranges = {load_fresh(p.count), load_fresh(p.count + 1), load_fresh(p.count + 2)};
    auto item_at = [&](int i) { return ranges.item(p, i); };
    queue.deal(p, ranges.groups() * p.row_blocks(), [](int) {}, item_at, serve_loaders);
  }
}

DEVICE void load_weights(const Problem& p, const TensorMap& map, Queue& queue, Ring ring,
                         u8* stages, Scales* scales, bool keep_in_l2) {
  const int lane = threadIdx.x % 32, blocks = p.k * p.k_splits / SCALE_COLUMNS;
  queue.consume([&](const Item& item) {
    const int first = item.expert * p.tiles + item.tile, skipped = item.k_split * p.k;
    const u32* scale = p.scales + (size_t)(first + lane % BLOCK_TILES) * blocks +
                       skipped / SCALE_COLUMNS + lane / BLOCK_TILES;
    // An expert's weights are seldom needed again unless this group is full.
    const bool is_full = item.tokens == (item.is_prompt ? GROUP : TOKENS);
    const u64 policy = (ROUTED ? is_full : keep_in_l2) ? normal_policy() : streaming_policy();
    const int tiles = min(BLOCK_TILES, p.tiles - item.tile);
    const u8* strip = p.weights + (size_t)(first + lane) * (p.k / 32 * PIECE_BYTES);
    const bool has_scale =
        FORMAT == FP8 && lane < DEPTH * BLOCK_TILES && lane % BLOCK_TILES < tiles;
    for (int column = 0; column < p.k; column += BLOCK_K, scale += DEPTH, ring.advance()) {
      ring.wait_empty();
      u8* to = stages + ring.stage * STAGE_BYTES + X_BYTES;
      if constexpr (ROUTED) {
        if (lane == 0) barrier_expect(ring.full(), tiles * TILE_PITCH);
        __syncwarp();
        if (lane < tiles) copy_bulk(to + lane * TILE_PITCH, strip, TILE_PITCH, ring.full(), policy);
        strip += TILE_PITCH;
      } else if (elect_one()) {
        barrier_expect(ring.full(), PIECES * PIECE_PITCH);
#pragma unroll
        for (int piece = 0; piece < PIECES; piece++)
          copy_box(to + piece * PIECE_PITCH, &map,
                   ((skipped + column) / 32 + piece) * (PIECE_BYTES / 4), first, ring.full(),
                   policy);
      }
      __syncwarp();
      if (has_scale) copy_async_4((u32*)scales[ring.stage].tiles + lane, scale);
      barrier_arrive_after_copies(ring.full());
    }
  });
}

// A loader thread's share of an expert's tokens of one kind: one chunk of every eighth line.
template <int COUNT, int STEP>
struct Lines {
  const uint4* from;  // runs along a row; the assembler would reload a fixed one for each copy
  u32 offsets[COUNT / 8];
  int tokens;

  DEVICE Lines(const void* rows, const u32* sources, int tokens, int thread)
      : from((const uint4*)rows + thread % 8), tokens(tokens) {
#pragma unroll
    for (int i = 0; i < COUNT / 8; i++) offsets[i] = sources[8 * i + thread / 8];
  }

  // Copies the next 128 bytes of each token. The last token fills up a step of STEP times eight
  // lines, since a condition for each line would double the time.
  DEVICE void copy(u8* to) {
#pragma unroll
    for (int i = 0; i < COUNT / 8; i++) {
      if (i % STEP == 0 && i <= 12 && tokens <= 8 * i) break;
      pin(offsets[i]);  // otherwise the compiler keeps a 64-bit pointer for each line
      copy_async_16(to + 8 * i * 128, from + offsets[i]);
    }
    from += 8;
  }
};

// The copy engine's views of a dense GEMM's operands.
struct Maps {
  TensorMap weights, prompts, generated;
};

// The warps that copy tokens into the ring.
DEVICE void load_tokens(const Problem& p, const u8* quantized, const Maps& maps, Queue& queue,
                        Sources& sources, Ring ring, u8* stages, Scales* scales, int capacity,
                        int thread) {
  constexpr int THREADS = LOADERS * 32, SCALE_PASSES = (GROUP + THREADS - 1) / THREADS;
  const int steps = p.k / BLOCK_K, own_chunk = swizzled<GROUP>(thread / 8, thread % 8);
  int phase = 0;
  queue.consume([&](const Item& item) {
    barrier_wait(&sources.found, phase), phase ^= 1;
    const int prompts = prompts_of(item, capacity).tokens, generated = generated_in(item);
    const int width = generated <= MOST_JOINED ? joined_width(generated) : TOKENS;
    Lines<GROUP, 2> prompt_lines(quantized, sources.prompts, prompts, thread);
    Lines<TOKENS, 1> generated_lines(p.x, sources.generated, generated, thread);
    // A quantized row has all of a token's slices, and then their scales.
    const int skipped = ROUTED ? 0 : item.k_split * p.k, box_row = item.first_row / p.slices;
    const float* token_scales[SCALE_PASSES];
#pragma unroll
    for (int i = 0; i < SCALE_PASSES; i++) {
      const u32 row = sources.prompts[min(thread + i * THREADS, GROUP - 1)] - skipped / 8;
      token_scales[i] =
          (const float*)(quantized + 16ull * row + p.slices * p.k) + skipped / SCALE_COLUMNS;
    }
    pdl_wait();  // this wait covers the writes of y, which all need these tokens
    pdl_release();
    for (int step = 0; step < steps; step++, ring.advance()) {
      u8* to = stages + ring.stage * STAGE_BYTES;
      if (step == max(0, steps - LEAD)) warp_arrive(&sources.wants_next);
      ring.wait_empty();
      if constexpr (ROUTED) {
        prompt_lines.copy(to + own_chunk);
#pragma unroll
        for (int slab = 0; slab < 2; slab++)
          generated_lines.copy(to + own_chunk + (first_generated_line(width) + slab * width) * 128);
      } else if (warp_index() == WARPS + 2 && elect_one()) {
        const int column = skipped + step * BLOCK_K;
        barrier_expect(ring.full(), generated ? X_BYTES : DEPTH * capacity * 128);
#pragma unroll
        for (int i = 0; i < 2 * DEPTH; i++)
          if (generated)
            copy_box(to + i * TOKENS * 128, &maps.generated, column / 2 + 32 * i, box_row,
                     ring.full());
          else if (i < DEPTH)
            copy_box(to + i * LINES_BYTES, &maps.prompts, column / 4 + 32 * i, box_row,
                     ring.full());
      }
#pragma unroll
      for (int i = 0; i < SCALE_PASSES * DEPTH; i++)
        if (const int token = thread + i / DEPTH * THREADS; token < prompts)
          copy_async_4(scales[ring.stage].tokens[i % DEPTH] + token,
                       token_scales[i / DEPTH] + DEPTH * step + i % DEPTH);
      barrier_arrive_after_copies(ring.full());
    }
  });
}

// `x` has the generated tokens' rows and `quantized` the prompt tokens'; they may be one tensor. A
// dense GEMM's `count` has the prompt tokens' range. The experts' `capacity` is that of route.cu,
// and a dense GEMM's is the rows in a box of prompt tokens. The other arguments are those of
// `Problem`.
KERNEL((WARPS + 2 + LOADERS) * 32, 1)
fp8_gemm(GRID_CONSTANT Maps maps, const u8* weights, const u32* weight_scales, const u16* x,
         const u8* quantized, void* y, const int* count, const uint4* groups, const int* slots,
         u32* item_counter, int tiles, int k, int choices, int slices, int capacity, int keep_in_l2,
         float limit) {
  DYNAMIC_SHARED(stages);
  if (ROUTED)
    slices = 1;
  else
    groups = nullptr;
  const Problem p = {weights,      weight_scales, x, y,       count,  groups, slots, nullptr,
                     item_counter, tiles,         k, choices, slices, slices, k,     limit};
  Scales* scales = (Scales*)(stages + STAGES * STAGE_BYTES);
  Magnitudes& magnitudes = *(Magnitudes*)(scales + STAGES);
  Ring ring((u8*)&magnitudes + QUANTIZES * sizeof(Magnitudes), STAGES);
  Queue& queue = *(Queue*)(ring.barriers + 2 * STAGES);
  Sources& sources = *(Sources*)(&queue + 1);
  const int warp = warp_index();
  if (threadIdx.x == 0) barrier_init(&sources.found, 1), barrier_init(&sources.wants_next, LOADERS);
  Ring(queue.barriers, QUEUED).prepare(1, WARPS + 1 + LOADERS);
  ring.init(1 + 32 + !ROUTED + LOADERS * 32, WARPS);

  if (warp >= WARPS) {
    if constexpr (SHIFT_REGISTERS) shrink_registers<56>();
    if (warp == WARPS) {
      // The experts' first GEMM releases only after its wait, so their second may read the groups,
      // and stream its weights, at once.
      if (p.gathers()) pdl_wait(), pdl_release();
      schedule(p, queue, sources, capacity), pdl_wait();
    } else if (warp == WARPS + 1) {
      load_weights(p, maps.weights, queue, ring, stages, scales, keep_in_l2);
    } else {
      load_tokens(p, quantized, maps, queue, sources, ring, stages, scales, capacity,
                  threadIdx.x - (WARPS + 2) * 32);
    }
  } else {
    if constexpr (SHIFT_REGISTERS) grow_registers<224>();
    auto stage_of = [&] {
      return Stage{stages + ring.stage * STAGE_BYTES, scales + ring.stage, warp};
    };
    queue.consume([&](const Item& item) {
      if constexpr (TOKENS > MOST_JOINED)
        if (generated_in(item) > MOST_JOINED)
          return multiply<MOST_JOINED + TOKEN_STEP>(p, item, warp, ring, nullptr, stage_of);
      const Item prompts = prompts_of(item, capacity);
#if WGMMA && GROUP == 128
      if (prompts.tokens > FEW_TOKENS) return multiply_many(p, item, prompts, warp, ring, stage_of);
#endif
      multiply_few<16>(p, item, prompts, warp, ring, magnitudes, stage_of);
    });
  }
}
