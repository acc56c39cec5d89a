// Merges the splits that a decode kernel stored, and writes those tokens' outputs. A warp takes 64
// dimensions of one head of one token. decode_splits.cuh has the defines.
#include "decode_splits.cuh"

constexpr int WARPS = 4, PARTS = PAIRS / 32, TOKEN_JOBS = HEADS * PARTS;
// A warp loads this many splits before it uses any. It loads them in eights, and so past the last.
constexpr int AT_ONCE = MAX_SPLITS < 64 ? 32 : 64;

// One lane's two dimensions, over the splits so far.
struct Merged {
  float low = 0.f, high = 0.f, top = NO_SCORE, total = 0.f;

  // Merges up to 32 splits. Lane i has the largest score and the total weight of split i.
  DEVICE void add(const u32* pairs, uint2 stats, int splits) {
    const float own_top = __uint_as_float(stats.x);
    float most = fmaxf(top, own_top);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      most = fmaxf(most, __shfl_up_sync(ALL_LANES, most, distance));
    const float before = __shfl_up_sync(ALL_LANES, most, 1);
    const Merge own = Merge::of(threadIdx.x % 32 ? before : top, own_top);
    top = __shfl_sync(ALL_LANES, most, 31);
    // Shared memory passes a split's three numbers to all lanes in one load.
    __shared__ float4 by_warp[WARPS][32];
    float4* factors = by_warp[threadIdx.x / 32];
    __syncwarp();
    factors[threadIdx.x % 32] = make_float4(own.earlier, own.next, __uint_as_float(stats.y), 0.f);
    __syncwarp();
    auto add_split = [&](int i) {
      const float4 four = factors[i];
      const Merge merge = {four.x, four.y};
      merge.add_pair(low, high, pairs[i]), merge.add(total, four.z);
    };
#pragma unroll
    for (int first = 0; first < 32; first += 8)
      if (first + 8 <= splits) {
#pragma unroll
        for (int i = first; i < first + 8; i++) add_split(i);
      } else if (first < splits) {
#pragma unroll
        for (int i = first; i < first + 7; i++)
          if (i < splits) add_split(i);
      }
  }

  // Merges up to AT_ONCE splits. `words` and `stats` point to the first.
  DEVICE void add_stored(const u32* words, const uint2* stats, int splits) {
    uint2 own[AT_ONCE / 32];
    u32 pairs[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i += 32)
      own[i / 32] = load_fresh(stats + min(i + (int)threadIdx.x % 32, splits - 1) * HEADS);
#pragma unroll
    for (int first = 0; first < AT_ONCE; first += 8)
      if (first < splits) {
#pragma unroll
        for (int i = first; i < first + 8; i++) pairs[i] = load_fresh(words + i * HEADS * PAIRS);
      }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i += 32)
      if (i < splits) add(pairs + i, own[i / 32], splits - i);
  }
};

// The `index`th token to merge, in `work`. Returns false if there is none.
DEVICE bool find_token(DecodeToken& work, const DecodeWork* list, const int* count, int index) {
  auto at = [&](int place) { return load_record(list[place / TOKENS].tokens + place % TOKENS); };
  const int entries = load_fresh(count);
  work = at(index);
  if (index >= entries * TOKENS || work.to_merge < 0) return false;
  if (work.to_merge != index) work = at(work.to_merge);
  return true;
}

KERNEL(32 * WARPS, AT_ONCE == 64 ? 4 : 7)
merge_partials(const u16* qkv, const DecodeWork* list, const int* count, const u32* partial_sums,
               const uint2* partial_stats, u32* out, int most_entries, float value_scale) {
  pdl_release();
#pragma unroll 1
  for (u32 job = blockIdx.x * WARPS + warp_index();; job += gridDim.x * WARPS) {
    const int index = job / TOKEN_JOBS;
    DecodeToken work;
    if (index >= most_entries * TOKENS || !find_token(work, list, count, index)) break;
    if (work.token < 0) continue;
    const int head = job / PARTS % HEADS, word = job % PARTS * 32 + threadIdx.x % 32;
    const int token = work.token, pair = pair_of_word(word);
    const u32 last = last_key(work.position);
    int left = last / split_tokens(last) + 1;
    u32 stored = work.first_partial * HEADS + head;
    if (left > 0) pdl_wait();  // the condition always holds, and puts the division before the wait
    const u32 gates = GATED ? load_fresh(gate_pairs(qkv, token, head) + pair) : 0;
    Merged merged;
#pragma unroll 1
    do {
      merged.add_stored(partial_sums + stored * PAIRS + word, partial_stats + stored, left);
      left -= AT_ONCE, stored += AT_ONCE * HEADS;
    } while (MAX_SPLITS > AT_ONCE && left > 0);
    out[((size_t)token * HEADS + head) * PAIRS + pair] =
        output_pair(merged.low, merged.high, output_factor(merged.total, value_scale), gates);
  }
  if (blockIdx.x == 0) pdl_wait();
}
