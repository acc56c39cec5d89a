// Merges the splits that decode.cu stored, and writes those tokens' outputs. A warp takes 64
// dimensions of one head of one token. decode_splits.cuh has the defines.
#include "decode_splits.cuh"

constexpr int WARPS = 4, PARTS = PAIRS / 32, TOKEN_JOBS = HEADS * PARTS;

// Merges up to 32 more splits into `sums`, `top` and `total`. `words` and `stats` point to the
// first.
DEVICE void merge_splits(float* sums, float& top, float& total, const u32* words,
                         const uint2* stats, int splits) {
  const int lane = threadIdx.x % 32;
  const uint2 mine = load_fresh(stats + min(lane, splits - 1) * HEADS);
  u32 pairs[32];
#pragma unroll
  for (int i = 0; i < 32; i++) pairs[i] = i < splits ? load_fresh(words + i * HEADS * PAIRS) : 0;
  // Lane i finds split i's factors, from the largest score before it.
  float most = fmaxf(top, __uint_as_float(mine.x));
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    most = fmaxf(most, __shfl_up_sync(ALL_LANES, most, distance));
  const float before = __shfl_up_sync(ALL_LANES, most, 1);
  const Merge factors = Merge::of(lane ? before : top, __uint_as_float(mine.x));
  top = __shfl_sync(ALL_LANES, most, 31);
#pragma unroll
  for (int i = 0; i < 32; i++) {
    if (i % 8 == 0 && i >= splits) break;
    const Merge merge = {__shfl_sync(ALL_LANES, factors.earlier, i),
                         __shfl_sync(ALL_LANES, factors.next, i)};
    const float weight = __uint_as_float(__shfl_sync(ALL_LANES, mine.y, i));
    if (i < splits) merge.add_pair(sums, pairs[i]), merge.add(total, weight);
  }
}

KERNEL(32 * WARPS, 8)
merge_partials(const u16* qkv, const DecodeWork* list, const int* count, const u32* partial_sums,
               const uint2* partial_stats, u32* out, float value_scale) {
  pdl_release();
  const int entries = load_fresh(count);
#pragma unroll 1
  for (int job = blockIdx.x * WARPS + warp_index(); job < entries * TOKENS * TOKEN_JOBS;
       job += gridDim.x * WARPS) {
    const int index = load_fresh(&list[job / (TOKENS * TOKEN_JOBS)].to_merge);
    if (index < 0) break;
    const DecodeWork work = load_record(list + index);
    const int member = job / TOKEN_JOBS % TOKENS, head = job / PARTS % HEADS;
    if (member >= work.tokens) continue;
    const int word = job % PARTS * 32 + threadIdx.x % 32, pair = pair_of_word(word);
    const int token = work.token + member, last = last_key(work.position + member);
    const int splits = last / split_tokens(last) + 1;
    size_t stored = (size_t)(work.first_partial + member * work.partials_per_token) * HEADS + head;
    pdl_wait();
    const u32 gates = GATED ? load_fresh(gate_pairs(qkv, token, head) + pair) : 0;
    float sums[2] = {}, top = NO_SCORE, total = 0.f;
#pragma unroll 1
    for (int left = splits; left > 0; left -= 32, stored += 32 * HEADS)
      merge_splits(sums, top, total, partial_sums + stored * PAIRS + word, partial_stats + stored,
                   left);
    out[((size_t)token * HEADS + head) * PAIRS + pair] =
        output_pair(sums, output_factor(total, value_scale), gates);
  }
  if (blockIdx.x == 0) pdl_wait();
}
