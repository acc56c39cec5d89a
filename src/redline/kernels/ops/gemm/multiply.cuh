// The loop and the epilogue of a warp that multiplies bf16 tokens by weights of any format. gemm.cu
// describes the defines and the order of the sums. `stage_of` returns the warp's view of the ring's
// current stage.
//
//   DRAINS  whether a stage's wgmmas finish before the next stage starts. Otherwise the assembler
//           keeps eight registers for each token width in the whole kernel
#pragma once
#include "ordered_split_k.cuh"
#include "weights.cuh"
#include "work_queue.cuh"
#if WGMMA
#include "wgmma.cuh"
#endif

constexpr int PIECES = BLOCK_K / 32;

template <int WIDTH, typename StageOf>
DEVICE void accumulate(float (*acc)[WIDTH / 2], int k, Ring& ring, StageOf stage_of) {
  constexpr int LOOKAHEAD = !WGMMA && TILES == 1 ? 2 : 1;
  [[maybe_unused]] u64* previous = ring.empty();
  for (int column = 0; column < k; column += BLOCK_K, ring.advance()) {
    const auto stage = stage_of();
    ring.wait_full();
    // Shared memory is read LOOKAHEAD pieces early, since a block may have no other warp to hide
    // the latency.
    Piece pieces[PIECES][TILES];
    [[maybe_unused]] u32 first_tokens[PIECES][4];
    auto load = [&](int piece) {
#pragma unroll
      for (int r = 0; r < TILES; r++) pieces[piece][r] = stage.weights(piece, r);
      if constexpr (!WGMMA) load_matrices(first_tokens[piece], stage.tokens(piece, 0));
    };
#pragma unroll
    for (int piece = 0; piece < LOOKAHEAD; piece++) load(piece);
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      if (piece + LOOKAHEAD < PIECES) load(piece + LOOKAHEAD);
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
          wgmma<WIDTH, 0>(acc[r], a[half][r], wgmma_descriptor<TOKENS>(stage.x) + offset / 16);
        wgmma_commit();
        wgmma_wait<1>();
        if (!DRAINS && piece == 0 && half == 0)
          barrier_arrive(previous, threadIdx.x % 32 == 0 && column > 0);
#endif
      }
#if !WGMMA
#pragma unroll
      for (int n = 0; n < WIDTH / 8; n++) {
        u32* b = first_tokens[piece];
        if (n) load_matrices(b, stage.tokens(piece, n));
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
          for (int r = 0; r < TILES; r++)
            mma(acc[r] + 4 * n, a[half][r], b[2 * half], b[2 * half + 1]);
      }
#endif
    }
    if constexpr (WGMMA && DRAINS)
      wgmma_wait<0>(), warp_arrive(ring.empty());
    else if constexpr (WGMMA)
      previous = ring.empty();
    else
      ring.release_after(depend_on_sums<TILES * WIDTH / 8>(acc[0]));
  }
#if WGMMA
  wgmma_wait<0>();
#pragma unroll
  for (int r = 0; r < TILES; r++) pin_all<WIDTH / 2>(acc[r]);
  // No fence is needed: the finished wgmmas depend on every read of the stage.
  if (!DRAINS) warp_arrive(previous);
#endif
}

// In FP8_CHANNEL, the scales of a lane's two rows in each of its warp's tiles.
struct RowScales {
  uint2 scales[TILES];

  DEVICE void load(const Problem& p, const Item& item, int tile) {
    if constexpr (FORMAT == FP8_CHANNEL)
#pragma unroll
      for (int r = 0; r < TILES; r++)
        scales[r] = load_fresh((const uint2*)p.scales + threadIdx.x % 32 / 4 +
                               8 * (item.expert * p.tiles + min(tile + r, p.tiles - 1)));
  }

  template <int WIDTH>
  DEVICE void apply(float (*acc)[WIDTH / 2]) const {
    if constexpr (FORMAT == FP8_CHANNEL)
#pragma unroll
      for (int r = 0; r < TILES; r++)
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++)
          acc[r][i] *= __uint_as_float(i / 2 % 2 ? scales[r].y : scales[r].x);
  }
};

// Writes a warp's outputs, from `tile` on. Lane i of `rows` has the rows of y for tokens i, i + 32
// and so on. The 4-bit formats scale the sums of a tile's halves by `top` and `bottom`.
template <int WIDTH>
DEVICE void write_sums(const Problem& p, const Item& item, int tile, const int* rows,
                       float (*acc)[WIDTH / 2], float top = 1.f, float bottom = 1.f) {
  constexpr int WORDS = WORDS_OF<OUTPUT>;
  const int lane = threadIdx.x % 32;
  u32* y = (u32*)p.y + first_word<OUTPUT>(tile);
#pragma unroll
  for (int n = 0; n < WIDTH / 8; n++) {
    u32 out[TILES * WORDS];
#pragma unroll
    for (int r = 0; r < TILES; r++) {
      float* c = acc[r] + 4 * n;
      if constexpr (SCALES_SUMS<FORMAT> && FORMAT != FP8_CHANNEL)
        c[0] *= top, c[1] *= top, c[2] *= bottom, c[3] *= bottom;
      finish_outputs<OUTPUT, LIMITED>(out + r * WORDS, c, p.limit);
    }
    const int row = __shfl_sync(ALL_LANES, rows[n / 4], n % 4 * 8 + lane / 4);
    if (n * 8 + lane / 4 < item.tokens)
      store_words<TILES * WORDS>(y + (size_t)row * (p.tiles * 4 * WORDS), out);
  }
}

// Computes one item and writes its output, at the smallest WIDTH that covers its tokens. `split_k`
// is needed only with several TURNS.
template <int WIDTH, typename StageOf>
DEVICE void multiply(const Problem& p, const Item& item, int warp, Ring& ring, SplitKWarp* split_k,
                     StageOf stage_of) {
  if constexpr (WIDTH < TOKENS)
    if (item.tokens > WIDTH)
      return multiply<WIDTH + (WIDTH < 96 ? TOKEN_STEP : 16)>(p, item, warp, ring, split_k,
                                                              stage_of);

  // Load the output rows and scales now, so that their latency is hidden behind the main loop.
  const int lane = threadIdx.x % 32, tile = item.tile + warp * TILES;
  int rows[(WIDTH + 31) / 32];
#pragma unroll
  for (int i = 0; i * 32 < WIDTH; i++) {
    const int token = min(i * 32 + lane, item.tokens - 1);
    rows[i] = p.scatters() ? load_fresh(p.slots + item.first_slot + token)
                           : item.first_row + token * p.slices;
  }
  // Scales of a tile's two halves; a pair of tiles has the same ones.
  float top = 1.f, bottom = 1.f;
  if constexpr (SCALES_SUMS<FORMAT> && FORMAT != FP8_CHANNEL) {
    const uint2 both =
        load_fresh((const uint2*)p.scales + item.expert * p.tiles + min(tile, p.tiles - 1));
    top = __uint_as_float(both.x), bottom = __uint_as_float(both.y);
  }
  constexpr bool IS_WIDEST = TILES * WIDTH > 256;  // it has no registers for row scales yet
  RowScales row_scales;
  if constexpr (!IS_WIDEST) row_scales.load(p, item, tile);

  float acc[TILES][WIDTH / 2] = {};
  if constexpr (TURNS > 1)
    split_k->accumulate<WIDTH>(acc[0], p.k, ring, stage_of);
  else
    accumulate<WIDTH>(acc, p.k, ring, stage_of);
  if (tile >= p.tiles || (TURNS > 1 && split_k->turn < TURNS - 1)) return;

  if constexpr (IS_WIDEST) row_scales.load(p, item, tile);
  row_scales.apply<WIDTH>(acc);
  write_sums<WIDTH>(p, item, tile, rows, acc, top, bottom);
}
