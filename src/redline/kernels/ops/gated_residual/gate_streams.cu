// A gated residual's second GEMM and read_streams.cu in one launch, which gives the same bits.
//
// A block takes 32 columns of every stream. Each warp multiplies one 16-row tile of bf16 weights,
// which it copies to shared memory while the first GEMM still runs. The normed streams are settled.
//
//   STREAMS, HIDDEN
//   TOKENS        the most tokens, up to eight
//   RANK, WRITES  see activate_streams.cu
//   SLICES        above 0: every block also does that kernel's work, on so many slices of `logits`
#define FORMAT BF16
#include "epilogue.cuh"
#include "gates.cuh"
#include "weights.cuh"

constexpr int WARPS = 2 * STREAMS, THREADS = WARPS * 32, SEGMENTS = HIDDEN / 32;
constexpr int CHUNKS = HIDDEN / 8, PIECES = RANK / 32, TILE_BYTES = PIECES * PIECE_BYTES;
typedef u32 Activations[RANK / 2 + 4];  // the padding spreads eight tokens over all memory banks

// A thread takes four logits at a time. The first block keeps the weights for write_streams.cu.
template <int COUNT>
DEVICE void activate(Activations* low, float* weights, const float* logits, int pitch, int tokens) {
  constexpr int FOURS = (RANK + WRITES + 3) / 4;
  for (int four = threadIdx.x; four < tokens * FOURS; four += THREADS) {
    const int token = four / FOURS, column = four % FOURS * 4;
    float parts[COUNT][4], v[4];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      load_floats<4>(parts[i], logits + (token * COUNT + i) * pitch + column);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Logit logit = Logit::of<COUNT>(parts[0] + i, 4);
      v[i] = logit.activation();
      if (i < WRITES && column == RANK && blockIdx.x == 0)
        weights[token * WRITES + i] = logit.write_weight();
    }
    if (column < RANK)
      *(uint2*)&low[token][column / 2] = make_uint2(to_bf16x2(v[0], v[1]), to_bf16x2(v[2], v[3]));
  }
}

KERNEL(THREADS, 2)
gate_streams(const float* logits, const uint4* activations, const u8* weights, const uint4* normed,
             const int* count, uint4* out, float* write_weights, int pitch) {
  DYNAMIC_SHARED(tiles);
  Activations* low = (Activations*)(tiles + WARPS * TILE_BYTES);
  auto gates = (uint4(*)[4][STREAMS])(low + TOKENS);
  pdl_release();
  const int warp = warp_index(), lane = threadIdx.x % 32;
  u8* tile = tiles + warp * TILE_BYTES;
  u64* arrived = (u64*)(gates + TOKENS) + warp;
  if (elect_one()) {
    const size_t index = (warp / 2 * SEGMENTS + blockIdx.x) * 2 + warp % 2;
    barrier_init(arrived, 1), fence_async(), barrier_expect(arrived, TILE_BYTES);
    copy_bulk(tile, weights + index * TILE_BYTES, TILE_BYTES, arrived, streaming_policy());
  }
  __syncwarp();
  // In the end, a thread takes eight columns of one token.
  const int tokens = load_fresh(count), own = threadIdx.x / 4, chunk = blockIdx.x * 4 + lane % 4;
  uint4 values[STREAMS];
#pragma unroll
  for (int s = 0; s < STREAMS; s++)
    if (own < tokens) values[s] = load_fresh(normed + (own * STREAMS + s) * CHUNKS + chunk);
  barrier_wait(arrived, 0), pdl_wait();

  if constexpr (SLICES > 0) {
    activate<SLICES>(low, write_weights, logits, pitch, tokens);
  } else {
    for (int i = threadIdx.x; i < tokens * (RANK / 8); i += THREADS)
      copy_async_16((uint4*)low[i / (RANK / 8)] + i % (RANK / 8), activations + i);
    wait_for_copies();
  }
  __syncthreads();

  // No output depends on the rows of the padding.
  float c[4] = {};
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    u32 a[4], b[4];
    Piece piece;
    piece.load(tile + i * PIECE_BYTES, nullptr, i);
    load_matrices(b, &low[min(lane % 8, TOKENS - 1)][i * 16 + lane / 8 * 4]);
#pragma unroll
    for (int half = 0; half < 2; half++)
      piece.decode(a, half), mma(c, a, b[2 * half], b[2 * half + 1]);
  }
  u32 words[WORDS_OF<PLAIN>];
  finish_outputs<PLAIN>(words, c);
  if (lane / 4 < tokens)
    store_words<2>((u32*)&gates[lane / 4][lane % 4][warp / 2] + warp % 2 * 2, words);
  __syncthreads();
  if (own < tokens) out[own * CHUNKS + chunk] = gated_mean(values, gates[own][lane % 4]);
}
