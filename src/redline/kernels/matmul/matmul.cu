// y = x Wᵀ for dense layers and experts, in every format and at every batch size.
//
// Each output is one fp32 accumulator that takes the groups of 16 columns in ascending order, and
// mma.sync and wgmma round such a chain alike. So only FORMAT and OUTPUT decide a bit.
//
// Weights are the tensor cores' wide operand, decoded in registers; tokens are the narrow one.
// A block walks over items of work: one group of tokens by WARPS * TILES tiles of 16 rows. One
// warp streams weights into a ring, LOADERS warps add the tokens, and WARPS warps multiply.
//
//   FORMAT      see weights.cuh
//   OUTPUT      PLAIN, GATED or FLOAT
//   TILES       16-row tiles per warp
//   TOKENS      the most tokens in a group: 1, 2, 4 or a multiple of TOKEN_STEP
//   TOKEN_STEP  a smaller group is computed at the next multiple of this
//   BLOCK_K     columns per stage, a multiple of 64
//   WGMMA       use Hopper's warp-group instruction
#include "ring.cuh"
#include "weights.cuh"
#if WGMMA
#include "wgmma.cuh"
#endif

enum { PLAIN, GATED, FLOAT };
constexpr int THREADS = (WARPS + 1 + LOADERS) * 32;
constexpr int BLOCK_TILES = WARPS * TILES, PIECES = BLOCK_K / 32, SLABS = BLOCK_K / 64;
constexpr int X_BYTES = TOKENS * BLOCK_K * 2, TILE_BYTES = PIECES * PIECE_BYTES;
constexpr int SCALE_WORDS = FORMAT == FP8 ? BLOCK_TILES * SLABS : 0;
constexpr int W_BYTES = BLOCK_TILES * TILE_BYTES + (SCALE_WORDS + 3) / 4 * 16;
// Three warp groups get 168 registers each, unless the loading one gives up its share.
constexpr bool SHIFT_REGISTERS = WGMMA && THREADS == 384;

struct Problem {
  const u8* weights;
  const u32* scales;
  const u16* x;
  void* y;
  const int* count;     // groups for experts, tokens for a dense layer
  const uint4* groups;  // null for a dense layer; see routing/route.cu
  const int* slots;
  int tiles, k;
  int gather;  // above 0: row slot / gather of x is read. Otherwise row `slot` of y is written
  bool reused;  // other blocks will want these weights soon
};

struct Item {
  int expert, first_slot, tokens, first_row, tile;
};

// Calls `run` with each of this block's items, fetching the next while one runs.
template <typename Run>
DEVICE void walk(const Problem& p, Run run) {
  const int row_blocks = divide_up(p.tiles, BLOCK_TILES);
  uint4 next;
  if (p.groups) next = load_fresh(p.groups + blockIdx.x / row_blocks);
  const int count = load_fresh(p.count), groups = p.groups ? count : divide_up(count, TOKENS);
  for (int i = blockIdx.x; i < groups * row_blocks; i += gridDim.x) {
    Item item;
    if (p.groups) {
      item = {(int)next.x, (int)next.y, (int)next.z, (int)next.w, i % row_blocks * BLOCK_TILES};
      const int ahead = (i + gridDim.x) / row_blocks;
      if (ahead < groups) next = load_fresh(p.groups + ahead);
    } else {
      // In bands of 16 groups, so that the blocks running together share both operands in L2.
      const int band = i / (16 * row_blocks) * 16, within = i % (16 * row_blocks);
      const int height = min(16, groups - band), first = (band + within % height) * TOKENS;
      item = {0, 0, min(TOKENS, count - first), first, within / height * BLOCK_TILES};
    }
    run(item);
  }
}

DEVICE void load_weights(const Problem& p, Ring ring, u8* stages) {
  const int lane = threadIdx.x % 32, scale_blocks = divide_up(p.k, 128);
  const u64 policy = p.reused ? normal_policy() : streaming_policy();
  walk(p, [&](const Item& item) {
    const int tiles = min(BLOCK_TILES, p.tiles - item.tile);
    const size_t first = (size_t)item.expert * p.tiles + item.tile;
    const u8* from = p.weights + (first + lane) * (p.k / 32 * PIECE_BYTES);
    const u32* scales = p.scales + first * scale_blocks;
    for (int column = 0; column < p.k; column += BLOCK_K, from += TILE_BYTES, ring.advance()) {
      u8* to = stages + ring.stage * W_BYTES;
      ring.wait_empty();
      if (lane == 0) barrier_expect(ring.full(), tiles * TILE_BYTES);
      __syncwarp();
      if (lane < tiles) copy_bulk(to + lane * TILE_BYTES, from, TILE_BYTES, ring.full(), policy);
      if constexpr (FORMAT == FP8) {
#pragma unroll
        for (int i = lane; i < lane + SCALE_WORDS; i += 32)
          if (i < tiles * SLABS)
            copy_async_4(to + BLOCK_TILES * TILE_BYTES + 4 * i,
                         scales + i / SLABS * scale_blocks + (column + i % SLABS * 64) / 128);
        barrier_arrive_after_copies(ring.full());
      }
    }
  });
}

// A warp copies one slab of four tokens at a time, or several slabs of fewer. The columns of
// absent tokens keep whatever the stage held: no other token's output depends on them.
DEVICE void load_tokens(const Problem& p, Ring ring, u8* stages, int loader) {
  constexpr int AT_ONCE = TOKENS < 4 ? TOKENS : 4, LANES = 32 / AT_ONCE;
  constexpr int PASSES = (TOKENS + AT_ONCE * LOADERS - 1) / (AT_ONCE * LOADERS);
  const int lane = threadIdx.x % 32, first_token = loader * AT_ONCE + lane / LANES;
  walk(p, [&](const Item& item) {
    u32 rows[PASSES];  // in 16-byte chunks
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int token = min(first_token + pass * AT_ONCE * LOADERS, item.tokens - 1);
      rows[pass] = p.gather ? load_fresh(p.slots + item.first_slot + token) : item.first_row + token;
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++)
      rows[pass] = (p.gather ? rows[pass] / p.gather : rows[pass]) * (p.k / 8);
    const uint4* from = (const uint4*)p.x + lane % LANES;
    for (int column = 0; column < p.k; column += BLOCK_K, from += BLOCK_K / 8, ring.advance()) {
      u8* to = stages + ring.stage * X_BYTES;
      ring.wait_empty();
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const int token = first_token + pass * AT_ONCE * LOADERS;
#pragma unroll
        for (int chunk = 0; chunk < BLOCK_K / 8; chunk += LANES)
          if (token < item.tokens && chunk + lane % LANES < BLOCK_K / 8)
            copy_async_16(to + swizzled<TOKENS>(token, chunk + lane % LANES),
                          from + rows[pass] + chunk);
      }
      barrier_arrive_after_copies(ring.full());
    }
  });
}

template <int WIDTH>
DEVICE void accumulate(float (*acc)[WIDTH / 2], int k, Ring& ring, const u8* x_stages,
                       const u8* w_stages, int warp) {
  constexpr int AHEAD = WGMMA ? FORMAT != BF16 : TILES == 1 ? 2 : 1;
  const int lane = threadIdx.x % 32;
  [[maybe_unused]] u64* previous = ring.empty();
  for (int column = 0; column < k; column += BLOCK_K, ring.advance()) {
    const u8 *x = x_stages + ring.stage * X_BYTES, *w = w_stages + ring.stage * W_BYTES;
    const u32* scales = (const u32*)(w + BLOCK_TILES * TILE_BYTES) + warp * TILES * SLABS;
    w += warp * TILES * TILE_BYTES;
    ring.wait_full();
    // Shared memory is read AHEAD pieces early, since a block may have only one warp to hide it.
    Piece pieces[PIECES][TILES];
    [[maybe_unused]] u32 first_tokens[PIECES][4];
    auto tokens_at = [&](int piece, int n) {
      return x + swizzled<TOKENS>((n * 8 + lane % 8) % TOKENS, piece * 4 + lane / 8);
    };
    auto load = [&](int piece) {
#pragma unroll
      for (int r = 0; r < TILES; r++)
        pieces[piece][r].load(w + r * TILE_BYTES + piece * PIECE_BYTES, scales + r * SLABS + piece / 2);
      if constexpr (!WGMMA) load_matrices(first_tokens[piece], tokens_at(piece, 0));
    };
#pragma unroll
    for (int piece = 0; piece < AHEAD; piece++) load(piece);
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      if (piece + AHEAD < PIECES) load(piece + AHEAD);
      u32 a[2][TILES][4];
#pragma unroll
      for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int r = 0; r < TILES; r++) pieces[piece][r].decode(a[half][r], half);
#if WGMMA
        // 16 columns multiply while the next are decoded. With more in flight, the assembler
        // runs short of registers and makes every wgmma wait for the one before.
        const int offset = piece / 2 * TOKENS * 128 + piece % 2 * 64 + half * 32;
        pin_all<TILES * 4>(a[half][0]);
        wgmma_begin();
#pragma unroll
        for (int r = 0; r < TILES; r++)
          wgmma<WIDTH, 0>(acc[r], a[half][r], describe<TOKENS>(x) + offset / 16, true);
        wgmma_commit();
        wgmma_wait<1>();
        if (piece == 0 && half == 0) barrier_arrive(previous, lane == 0 && column > 0);
#endif
      }
#pragma unroll
      for (int n = 0; n < (WGMMA ? 0 : WIDTH / 8); n++) {
        u32* b = first_tokens[piece];
        if (n) load_matrices(b, tokens_at(piece, n));
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
          for (int r = 0; r < TILES; r++) mma(acc[r] + 4 * n, a[half][r], b[2 * half], b[2 * half + 1]);
      }
    }
    if constexpr (WGMMA) previous = ring.empty();
    else release_stage(ring.empty());
  }
#if WGMMA
  wgmma_wait<0>();
#pragma unroll
  for (int r = 0; r < TILES; r++) pin_all<WIDTH / 2>(acc[r]);
  release_stage(previous);
#endif
}

DEVICE float silu_mul(float gate, float up) {
  return gate * fast_reciprocal(1.f + fast_exp2(gate * -LOG2_E)) * up;
}

// What one lane writes for one tile and eight tokens. Transposing gives it a single token, and
// packing.py has ordered the rows so that its columns are adjacent, and those of the next tile too.
constexpr int WORDS = OUTPUT == GATED ? 1 : OUTPUT == PLAIN ? 2 : 4;

DEVICE void finish_outputs(u32* out, const float* c) {
  if constexpr (OUTPUT == GATED) {
    out[0] = transpose_matrix(to_bf16x2(silu_mul(c[0], c[2]), silu_mul(c[1], c[3])));
  } else {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float first = c[2 * half], second = c[2 * half + 1];
      if constexpr (OUTPUT == PLAIN) {
        out[half] = transpose_matrix(to_bf16x2(first, second));
      } else {
        const u32 a = __float_as_uint(first), b = __float_as_uint(second);
        const u32 low = transpose_matrix(__byte_perm(a, b, 0x5410));
        const u32 high = transpose_matrix(__byte_perm(a, b, 0x7632));
        out[2 * half] = __byte_perm(low, high, 0x5410);
        out[2 * half + 1] = __byte_perm(low, high, 0x7632);
      }
    }
  }
}

template <int COUNT>
DEVICE void store_words(u32* to, const u32* v) {
  if constexpr (COUNT == 1) *to = v[0];
  if constexpr (COUNT == 2) *(uint2*)to = make_uint2(v[0], v[1]);
#pragma unroll
  for (int i = 0; i + 4 <= COUNT; i += 4) *(uint4*)(to + i) = make_uint4(v[i], v[i + 1], v[i + 2], v[i + 3]);
}

// Computes WIDTH tokens, or as many more steps of them as the item needs.
template <int WIDTH>
DEVICE void multiply(const Problem& p, const Item& item, Ring& ring, const u8* x_stages,
                     const u8* w_stages, int warp) {
  if constexpr (WIDTH < TOKENS)
    if (item.tokens > WIDTH)
      return multiply<WIDTH + TOKEN_STEP>(p, item, ring, x_stages, w_stages, warp);

  // Fetch what the output will need, so that its latency passes during the products.
  const int lane = threadIdx.x % 32, tile = item.tile + warp * TILES;
  int rows[(WIDTH + 31) / 32];
#pragma unroll
  for (int i = 0; i * 32 < WIDTH; i++) {
    const int token = min(i * 32 + lane, item.tokens - 1);
    rows[i] = p.groups && !p.gather ? load_fresh(p.slots + item.first_slot + token)
                                    : item.first_row + token;
  }
  float top = 1.f, bottom = 1.f;  // the same for a pair of tiles
  if constexpr (FORMAT == NVFP4) {
    const uint2 both =
        load_fresh((const uint2*)p.scales + item.expert * p.tiles + min(tile, p.tiles - 1));
    top = __uint_as_float(both.x), bottom = __uint_as_float(both.y);
  }

  float acc[TILES][WIDTH / 2] = {};
  accumulate<WIDTH>(acc, p.k, ring, x_stages, w_stages, warp);
  if (tile >= p.tiles) return;

  u32* y = (u32*)p.y + (tile / 2 * 8 + lane % 4 * 2 + tile % 2) * WORDS;
#pragma unroll
  for (int n = 0; n < WIDTH / 8; n++) {
    u32 out[TILES * WORDS];
#pragma unroll
    for (int r = 0; r < TILES; r++) {
      float* c = acc[r] + 4 * n;
      if constexpr (FORMAT == NVFP4) c[0] *= top, c[1] *= top, c[2] *= bottom, c[3] *= bottom;
      finish_outputs(out + r * WORDS, c);
    }
    const int row = __shfl_sync(ALL_LANES, rows[n / 4], n % 4 * 8 + lane / 4);
    if (n * 8 + lane / 4 < item.tokens)
      store_words<TILES * WORDS>(y + (size_t)row * (p.tiles * 4 * WORDS), out);
  }
}

KERNEL(THREADS, 1)
matmul(const u8* weights, const u32* scales, const u16* x, void* y, const int* count,
       const uint4* groups, const int* slots, int tiles, int k, int gather, int reused,
       int stages) {
  static_assert(TILES <= 2 && BLOCK_TILES <= 32, "a warp writes at most a pair of tiles");
  DYNAMIC_SHARED(x_stages);
  u8* w_stages = x_stages + stages * X_BYTES;
  const Problem p = {weights, scales, x, y, count, groups, slots, tiles, k, gather, reused != 0};
  Ring ring(w_stages + stages * W_BYTES, stages);
  ring.init(1 + (FORMAT == FP8 ? 32 : 0) + LOADERS * 32, WARPS);

  const int warp = warp_index();
  if (warp >= WARPS) {
    if constexpr (SHIFT_REGISTERS) shrink_registers<56>();
    // Weights start flowing while the previous kernel runs, unless that kernel is choosing the
    // experts. The experts' first product releases only after its wait, so their second may
    // read the groups at once.
    if (warp > WARPS || gather) pdl_wait();
    if (warp == WARPS) load_weights(p, ring, w_stages);
    else load_tokens(p, ring, x_stages, warp - WARPS - 1);
  } else {
    if constexpr (SHIFT_REGISTERS) grow_registers<224>();
    pdl_wait();
    pdl_release();
    walk(p, [&](const Item& item) { multiply<TOKEN_STEP>(p, item, ring, x_stages, w_stages, warp); });
  }
}
