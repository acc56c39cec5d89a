// y = x Wᵀ for dense layers and MoE experts, in every weight format and at every batch size.
//
// Each output is one fp32 accumulator that takes the groups of 16 columns in ascending order, and
// mma.sync and wgmma round such a chain alike. So of the defines below, only FORMAT, OUTPUT and
// LIMITED affect the result's bits.
//
// The weights are the tensor cores' wide (A) operand, and are dequantized in registers. The tokens
// are the narrow (B) operand. A persistent block takes work items from a queue (work_queue.cuh).
// One warp streams an item's weights into a ring of stages, LOADERS warps copy in its tokens, and
// WARPS warps multiply.
//
//   FORMAT      the weight format; see weights.cuh
//   OUTPUT      PLAIN, GATED or FLOAT; see epilogue.cuh
//   LIMITED     whether SwiGLU is clamped
//   TILES       16-row tiles per warp
//   TOKENS      the most tokens in a group, which is what one item multiplies
//   TOKEN_STEP  a smaller group is computed at the next multiple of this, or of 16 above 96
//   BLOCK_K     columns per stage, a multiple of 64 and of an INT4 group
//   WGMMA       whether to use Hopper's warp-group instruction
//   TURNS       warps that share a tile; see ordered_split_k.cuh
#define DRAINS 0
#include "l2_prefetch.cuh"
#include "multiply.cuh"

constexpr int WORKERS = WARPS * TURNS, THREADS = (WORKERS + 1 + LOADERS) * 32;
constexpr int SLABS = BLOCK_K / 64;
constexpr int X_BYTES = TOKENS * BLOCK_K * 2, TILE_BYTES = PIECES * PIECE_BYTES;
constexpr int SCALE_WORDS = FORMAT == FP8 ? BLOCK_TILES * SLABS : 0;
constexpr int W_BYTES = BLOCK_TILES * TILE_BYTES + (SCALE_WORDS + 3) / 4 * 16;
// Three warp groups would get only 168 registers a thread, so the loading group gives up most of
// its share to the other two.
// SM120 needs that only for its widest tile. Its shares are those at which the assembler spills
// least, which for no clear reason leave the loaders more.
constexpr bool SHIFT_REGISTERS =
    (WGMMA || (IS_SM12 && WORKERS == 8 && TILES * TOKENS >= 256)) && THREADS == 384;
constexpr int WORKER_REGISTERS = WGMMA ? 224 : FORMAT == FP8 ? 192 : 200;
constexpr int LOADER_REGISTERS = 3 * 168 - 2 * WORKER_REGISTERS;

// The warp that streams weights into the ring. Its first pass around the ring overlaps the kernels
// before this one, so it is spread out at `pace`, unless that is 0 or SHIFT_REGISTERS is set.
DEVICE void load_weights(const Problem& p, Queue& queue, Ring ring, u8* stages, int pace,
                         Lookup lookup) {
  const int lane = threadIdx.x % 32, scale_blocks = divide_up(p.k * p.k_splits, 128);
  const u64 policy = p.keep_in_l2 ? normal_policy() : streaming_policy();
  const int pitch = p.k_splits * (p.k / 32 * PIECE_BYTES);
  int paced = pace ? ring.stages : 0;
  Pacer pacer = {pace};
  queue.produce(p, lookup, [&](const Item& item, auto nearly_done) {
    const int tiles = min(BLOCK_TILES, p.tiles - item.tile);
    const size_t first = (size_t)item.expert * p.tiles + item.tile;
    const u8* from = p.weights + (first * p.k_splits + item.k_split) * (p.k / 32 * PIECE_BYTES);
    if constexpr (SHIFT_REGISTERS) from += (size_t)lane * pitch;
    const u32* scales = p.scales + first * scale_blocks;
    for (int column = 0; column < p.k; column += BLOCK_K, from += TILE_BYTES, ring.advance()) {
      u8* to = stages + ring.stage * W_BYTES;
      if (column == max(0, p.k - 2 * BLOCK_K)) nearly_done();
      ring.wait_empty();
      if constexpr (SHIFT_REGISTERS) {  // one lane per tile: a single lane would spill registers
        if (lane == 0) barrier_expect(ring.full(), tiles * TILE_BYTES);
        __syncwarp();
        if (lane < tiles) copy_bulk(to + lane * TILE_BYTES, from, TILE_BYTES, ring.full(), policy);
      } else if (elect_one()) {
        auto copy = [&](int tile) {
          copy_bulk(to + tile * TILE_BYTES, from + tile * pitch, TILE_BYTES, ring.full(), policy);
        };
        barrier_expect(ring.full(), tiles * TILE_BYTES);
        if (paced > 0) {
          if (paced == ring.stages) pacer.due = cycles();
#pragma unroll 1
          for (int tile = 0; tile < tiles; tile++) pacer.spend(TILE_BYTES), copy(tile);
        } else {
#pragma unroll
          for (int tile = 0; tile < BLOCK_TILES; tile++)
            if (tile < tiles) copy(tile);
        }
      }
      paced--;
      __syncwarp();
      if constexpr (FORMAT == FP8) {
#pragma unroll
        for (int i = lane; i < lane + SCALE_WORDS; i += 32)
          if (i < tiles * SLABS)
            copy_async_4(to + BLOCK_TILES * TILE_BYTES + 4 * i,
                         scales + i / SLABS * scale_blocks +
                             (item.k_split * p.k + column + i % SLABS * 64) / 128);
        barrier_arrive_after_copies(ring.full());
      }
    }
  });
}

// The warps that copy tokens into the ring. A warp copies one 64-column slab of four tokens at a
// time, or several slabs of fewer tokens.
//
// A group may have fewer than TOKENS tokens, and no output depends on the unused rows. In a small
// group they are the majority, and are zeroed all the same: zeros take less power to multiply, so a
// GPU at its power limit runs faster.
DEVICE void load_tokens(const Problem& p, Queue& queue, Ring ring, u8* stages, int loader) {
  constexpr int AT_ONCE = TOKENS < 4 ? TOKENS : 4, LANES = 32 / AT_ONCE;
  constexpr bool CLEARS = TOKENS >= 4 && TOKENS <= 16;
  // Loaders alternate every eight tokens, which is the swizzle's period. That saves registers.
  constexpr int PASSES = TOKENS < 8 ? 1 : (TOKENS / 8 + LOADERS - 1) / LOADERS * 2;
  const int lane = threadIdx.x % 32, first_token = loader * 8 + lane / LANES;
  auto token_offset = [](int pass) { return pass / 2 * 8 * LOADERS + pass % 2 * 4; };
  queue.consume([&](const Item& item) {
    u32 first = first_token;
    // Otherwise the compiler keeps each pass's token in a register, and some spill.
    if constexpr (SHIFT_REGISTERS) pin(first);
    u32 rows[PASSES];  // offsets into x, in 16-byte chunks
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int token = min((int)first + token_offset(pass), item.tokens - 1);
      rows[pass] = p.gathers() && p.groups ? load_fresh(p.slots + item.first_slot + token)
                                           : item.first_row + token * p.slices;
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
      rows[pass] =
          (p.gathers() ? rows[pass] / p.choices : rows[pass]) * (p.x_pitch / 8) + lane % LANES;
    const int tokens_left = item.tokens - first_token;
    if (!p.overlapped) pdl_wait();  // this wait covers the writes of y, which all need these tokens
    pdl_release();
    for (int column = 0; column < p.k; column += BLOCK_K, ring.advance()) {
      u8* to = stages + ring.stage * X_BYTES;
      auto each_chunk = [&](int pass, bool wanted, auto write) {
        const int chunk_offset =
            swizzled<TOKENS>(first_token + token_offset(pass % 2), lane % LANES);
#pragma unroll
        for (int chunk = 0; chunk < BLOCK_K / 8; chunk += LANES)
          if (wanted && chunk + lane % LANES < BLOCK_K / 8)
            write(to + chunk_offset + (token_offset(pass / 2 * 2) + chunk / 8 * TOKENS) * 128,
                  chunk);
      };
      ring.wait_empty();
      // The zeroing has its own loop. As an `else` of the copies, it would make each copy branch
      // and take ten times as long.
      if (CLEARS && column < ring.stages * BLOCK_K) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
          each_chunk(pass, token_offset(pass) >= tokens_left,
                     [](u8* at, int) { *(uint4*)at = make_uint4(0, 0, 0, 0); });
      }
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        pin(rows[pass]);  // otherwise the compiler keeps a 64-bit pointer for each pass
        const uint4* from = (const uint4*)p.x + rows[pass];
        rows[pass] += BLOCK_K / 8;
        each_chunk(pass, token_offset(pass) < tokens_left,
                   [&](u8* at, int chunk) { copy_async_16(at, from + chunk); });
      }
      barrier_arrive_after_copies(ring.full());
    }
  });
}

// One warp's view of a stage.
struct Stage {
  const u8 *x, *w;
  int warp;

  DEVICE Piece weights(int piece, int r) const {
    const int tile = warp * TILES + r;
    const u32* scales = (const u32*)(w + BLOCK_TILES * TILE_BYTES) + tile * SLABS + piece / 2;
    Piece loaded;
    loaded.load(w + tile * TILE_BYTES + piece * PIECE_BYTES, scales, piece);
    return loaded;
  }

  // This lane's address for load_matrices, for tokens 8 n to 8 n + 7.
  DEVICE const u8* tokens(int piece, int n) const {
    const int lane = threadIdx.x % 32;
    return x + swizzled<TOKENS>((n * 8 + lane % 8) % TOKENS, piece * 4 + lane / 8);
  }
};

KERNEL(THREADS, 1)
gemm(const u8* weights, const u32* scales, const u16* x, void* y, const int* count,
     const uint4* groups, const int* slots, const int* ids, u32* item_counter, int tiles, int k,
     int choices, int slices, int k_splits, int x_pitch, float limit, int keep_in_l2,
     int overlapped, int stages, int pace, Prefetch prefetch, int settles) {
  static_assert(TILES <= (TURNS > 1 ? 1 : 2) && BLOCK_TILES <= 32, "no such tile");
  if (!settles) pdl_release();  // see `Kernels.batched_gemm`
  DYNAMIC_SHARED(x_stages);
  u8* w_stages = x_stages + stages * X_BYTES;
  const Problem p = {weights, scales,       x,          y,         count,   groups, slots,
                     ids,     item_counter, tiles,      k,         choices, slices, k_splits,
                     x_pitch, limit,        keep_in_l2, overlapped};
  Ring ring(w_stages + stages * W_BYTES, stages);
  Queue& queue = *(Queue*)(ring.barriers + 2 * stages);
  Handoff* handoff = (Handoff*)(&queue + 1);
  const int warp = warp_index();
  Lookup lookup;
  if (warp == WORKERS) {
    lookup.locate(p, blockIdx.x);
    if (!p.gathers()) lookup.fetch();
  }
  if (TURNS > 1 && warp < WORKERS && threadIdx.x % 32 == 0)
    barrier_init(handoff[warp / TURNS].ready + warp % TURNS, 32);
  Ring(queue.barriers, QUEUED).prepare(1, WORKERS + LOADERS);
  ring.init(1 + (FORMAT == FP8 ? 32 : 0) + LOADERS * 32, WARPS);

  if (warp >= WORKERS) {
    if constexpr (SHIFT_REGISTERS) shrink_registers<LOADER_REGISTERS>();
    // Weights start streaming while the previous kernel still runs, unless that kernel is the
    // routing, which decides whose weights are needed. The experts' first GEMM releases only after
    // its wait, so their second GEMM may read the groups at once.
    if (p.gathers()) pdl_wait(), pdl_release();
    if (warp == WORKERS) {
      if (p.gathers()) lookup.fetch();
      load_weights(p, queue, ring, w_stages, pace, lookup);
      // An unpaced prefetch would slow the previous kernel.
      if (prefetch.bytes && !pace) pdl_wait();
      if (prefetch.bytes) prefetch.issue(pace);
    } else {
      load_tokens(p, queue, ring, x_stages, warp - WORKERS - 1), pdl_wait();
    }
  } else {
    if constexpr (SHIFT_REGISTERS) grow_registers<WORKER_REGISTERS>();
    SplitKWarp split_k = {handoff[warp / TURNS], warp % TURNS};
    auto stage_of = [&] {
      return Stage{x_stages + ring.stage * X_BYTES, w_stages + ring.stage * W_BYTES, warp / TURNS};
    };
    queue.consume([&](const Item& item) {
      multiply<TOKEN_STEP>(p, item, warp / TURNS, ring, &split_k, stage_of);
    });
  }
}
