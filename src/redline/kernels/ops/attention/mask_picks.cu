// Turns a token's picks into a mask for prefill.cu, which has a bit for each block of tokens. The
// token's own block has its bit too, if it is unfinished. There is one thread block per token.
//
//   PICKS, BLOCK_TOKENS
//   MASK_WORDS  a token past the mask's last block gets no mask
#include "common.cuh"

constexpr int THREADS = 128;

KERNEL(THREADS, 1)
mask_picks(const int* picks, const int* count, const int* positions, int* masks) {
  __shared__ int words[MASK_WORDS];
  pdl_release();
  const size_t token = blockIdx.x;
  const int position = token < load_fresh(count) ? load_fresh(positions + token) : -1;
  if ((u32)position >= MASK_WORDS * 32 * BLOCK_TOKENS) return token ? void() : pdl_wait();
  const int own = position / BLOCK_TOKENS, unfinished = (position + 1) % BLOCK_TOKENS > 0;
  for (int i = threadIdx.x; i < MASK_WORDS; i += THREADS)
    words[i] = i == own / 32 ? (u32)unfinished << own % 32 : 0;
  __syncthreads();
  pdl_wait();
#pragma unroll
  for (int i = 0; i < PICKS; i += THREADS) {
    const int index = i + threadIdx.x;
    const int pick = index < PICKS ? load_fresh(picks + token * PICKS + index) : -1;
    if (pick >= 0) atomicAdd(words + pick / 32, (int)(1u << pick % 32));  // the picks are distinct
  }
  __syncthreads();
  for (int i = threadIdx.x; i < MASK_WORDS; i += THREADS) masks[token * MASK_WORDS + i] = words[i];
}
