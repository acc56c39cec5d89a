// Hashes the n-grams that a token ends, and fetches their rows from the table in host memory. There
// is one block per token, and one warp per head. The ids come from the history, so the look-up
// needs nothing from the host's CPU, also for drafts and for tokens that were just sampled.
//
//   HEADS, ORDER
//   WARPS           with fewer warps than heads, each takes several
//   VALUES_PER_ROW  a multiple of 8, up to 256
//   ITEM_BYTES      1 for e4m3, 2 for bf16 or 4 for fp32
#include "cache_rows.cuh"

constexpr int ROW_BYTES = VALUES_PER_ROW * ITEM_BYTES, CHUNKS = VALUES_PER_ROW / 8;

struct Constants {  // see `HostTable.constants`
  u64 multipliers[ORDER], sizes[HEADS], offsets[HEADS];

  DEVICE u64 shard(int index) const { return ((const u64*)(this + 1))[index]; }
};

DEVICE uint4 to_bf16x8(const u8* from, float scale) {
  u32 words[8] = {};
#pragma unroll
  for (int i = 0; i < 8 * ITEM_BYTES; i++) words[i / 4] |= (u32)from[i] << i % 4 * 8;
  if (ITEM_BYTES == 2) return make_uint4(words[0], words[1], words[2], words[3]);
  u32 pairs[4];
  widen_e4m3x8(pairs, make_uint2(words[0], words[1]));
  float v[8];
  unpack_bf16x8(v, make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]));
#pragma unroll
  for (int i = 0; i < 8; i++) v[i] = ITEM_BYTES == 1 ? v[i] * scale : __uint_as_float(words[i]);
  return pack_bf16x8(v);
}

KERNEL(32 * WARPS, 1)
embed_ngrams(const Constants* constants, const int* history, Tokens tokens, uint4* out,
             int shard_rows, int eos, float scale) {
  __shared__ uint4 staged[WARPS][(ROW_BYTES + 30) / 16];
  pdl_release();
  const size_t token = blockIdx.x;
  if (token >= load_fresh(tokens.count)) return token ? void() : pdl_wait();
  const int lane = threadIdx.x % 32, warp = warp_index();
  const int request = load_fresh(tokens.rows + token), last = load_fresh(tokens.positions + token);
  pdl_wait();
  int ids[ORDER];
#pragma unroll
  for (int back = 0; back < ORDER; back++) {
    const int at = max(last - back, 0);
    const size_t page = tokens.page(request, at / PAGE_TOKENS);
    ids[back] = load_fresh(history + page * PAGE_TOKENS + at % PAGE_TOKENS);
    if (back > last || (back > 1 && ids[back - 1] == eos)) ids[back] = eos;
  }

  for (int head = warp; head < HEADS; head += WARPS) {
    u64 hash = 0;
#pragma unroll
    for (int back = 0; back < ORDER; back++)
      if (back < 2 + head / (HEADS / (ORDER - 1))) hash ^= ids[back] * constants->multipliers[back];
    const u64 row = constants->offsets[head] + hash % constants->sizes[head];
    // A row may start at any byte. The aligned chunks that cover it are within its mapped pages.
    const u64 address = constants->shard(row / shard_rows) + row % shard_rows * ROW_BYTES;
    const int skew = address % 16;
    __syncwarp();
    for (int i = lane; 16 * i < skew + ROW_BYTES; i += 32)
      staged[warp][i] = load_fresh((const uint4*)(address - skew) + i);
    __syncwarp();
    if (lane < CHUNKS)
      out[(token * HEADS + head) * CHUNKS + lane] =
          to_bf16x8((const u8*)staged[warp] + skew + lane * 8 * ITEM_BYTES, scale);
  }
}
