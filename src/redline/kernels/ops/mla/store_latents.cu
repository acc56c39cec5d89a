// Norms a token's latents, and rotates and stores those that are cached, with one block per token.
// Each thread has one chunk. The first warps take the query's latent, the next take the KV row, and
// the last takes the index key.
//
// In a small step without prompt tokens, further blocks run the layer's compressors, and further
// warps copy the token's inputs to the compressors' rings. A ring has a spare slot for each draft,
// so the copy overwrites nothing that this step reads.
//
//   RANK           the width of the query's latent
//   NORMED         how many values at the KV row's start are normed
//   ROW_*, KEY_*   the formats of the KV row and the index key
//   HAS_KEY        whether `x` ends with an index key
//   ROW_SHARES     the blocks that share a compressor of entries in the KV row's format, or 0
//   COMPRESS_KEYS  whether a compressor makes index keys
#include "compress.cuh"

typedef RowFormat<ROW_WIDTH, ROW_CODED, ROW_BLOCK, ROW_SCALE_BYTES> Row;
typedef RowFormat<KEY_WIDTH, KEY_CODED, KEY_BLOCK, KEY_SCALE_BYTES> Key;
constexpr int QUERY_WARPS = (RANK + 255) / 256, KEY_WARP = QUERY_WARPS + (ROW_WIDTH + 255) / 256;
constexpr bool COMPRESS_ROWS = ROW_SHARES > 0;
// These must match gpu_store.py.
constexpr int BLOCKS = 1 + ROW_SHARES + COMPRESS_KEYS, COPIERS = BLOCKS > 1 ? 128 : 0;
constexpr int NORMERS = (KEY_WARP + HAS_KEY) * 32;
constexpr int THREADS =
    COMPRESS_ROWS && ROW_WIDTH > NORMERS + COPIERS ? ROW_WIDTH : NORMERS + COPIERS;
// A block mostly waits for loads, so a large step needs many on each SM.
constexpr int PER_SM = BLOCKS == 1 ? 1152 / THREADS : RATIO < 16 ? 2 : 1;

// The threads past the normers copy. With two rings, the last 64 take the keys' ring.
DEVICE void keep_inputs(RowRing rows, RowRing keys, int token, int row, int position) {
  const int thread = threadIdx.x - NORMERS,
            for_rows = COMPRESS_ROWS * (THREADS - NORMERS - 64 * COMPRESS_KEYS);
  const RowRing tail = thread < for_rows ? rows : keys;
  u8* to = tail.slot(row, position);
  pdl_wait();
  copy_row(to, tail.fresh + (size_t)token * tail.fresh_pitch, tail.row_bytes,
           thread < for_rows ? thread : thread - for_rows,
           thread < for_rows ? for_rows : THREADS - NORMERS - for_rows);
}

// `window` has an arena if the rows go straight into its ring, as well as to `fresh`.
KERNEL(THREADS, PER_SM)
store_latents(const uint4* x, const float* query_gain, const float* row_gain, const float* key_gain,
              const float* key_bias, Rotations rotations, Tokens tokens, Pool entries, Pool keys,
              RowRing window, Compressor of_rows, Compressor of_keys, Meeting meeting,
              uint4* queries, u8* fresh, int pitch, float eps, float key_eps) {
  __shared__ float squares_of[KEY_WARP];
  pdl_release();
  const size_t token = blockIdx.x / BLOCKS;
  const int count = load_fresh(tokens.count), role = blockIdx.x % BLOCKS;
  const int row = load_fresh(tokens.rows + token), position = load_fresh(tokens.positions + token);
  if (token >= count) return blockIdx.x ? void() : pdl_wait();
  if (role && (position + 1) % RATIO) return;
#if ROW_SHARES
  if (role && role <= ROW_SHARES) {
    const Meeting own = {meeting.means + token * Row::WIDTH, meeting.arrivals + token};
    if (threadIdx.x < Row::WIDTH)
      compress_entry<Row, ROW_SHARES>(of_rows, row, position + 1, rotations, tokens, role - 1, own);
    return;
  }
#endif
#if COMPRESS_KEYS
  if (role) {
    if (threadIdx.x < Key::WIDTH)
      compress_entry<Key>(of_keys, row, position + 1, rotations, tokens);
    return;
  }
#endif
  if (COPIERS && threadIdx.x >= NORMERS)
    return keep_inputs(of_rows.tail, of_keys.tail, token, row, position);
  const int warp = warp_index(), kind = (warp >= QUERY_WARPS) + (warp >= KEY_WARP);
  const int first_warp = kind == 0 ? 0 : kind == 1 ? QUERY_WARPS : KEY_WARP;
  const int chunk = threadIdx.x - first_warp * 32;
  const int width = kind == 0 ? RANK : kind == 1 ? ROW_WIDTH : KEY_WIDTH;
  const int normed = kind == 1 ? NORMED : width;
  float v[8] = {}, gain[8] = {}, bias[8] = {};
  if (chunk * 8 < normed)
    load_floats<8>(gain, (kind == 0 ? query_gain : kind == 1 ? row_gain : key_gain) + chunk * 8);
  if (kind == 2 && chunk * 8 < width) load_floats<8>(bias, key_bias + chunk * 8);
  u8* to = nullptr;
  if (kind == 1) to = fresh ? fresh + token * Row::BYTES : entries.entry(tokens, row, position);
  if (kind == 2) to = keys.entry(tokens, row, position);
  u8* slot = kind == 1 && window.arena ? window.slot(row, position) : nullptr;
  const Rotation rotation =
      kind ? rotations.of(chunk, kind == 1 ? ROW_WIDTH - rotations.dims : 0, position) : Rotation{};
  pdl_wait();
  const int first_chunk = (kind > 0) * RANK / 8 + (kind > 1) * Row::CHUNKS;
  if (chunk * 8 < width) unpack_bf16x8(v, load_fresh(x + token * pitch + first_chunk + chunk));

  float squares = 0.f;
  if (kind == 2) {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < 8; i++) sum += v[i];
    const float mean = lanes_sum(sum) / width;
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] -= mean;
  }
#pragma unroll
  for (int i = 0; i < 8; i++) squares = fmaf(v[i], v[i], squares);
  squares = lanes_sum(chunk * 8 < normed ? squares : 0.f);
  if (kind < 2) squares_of[warp] = squares;
  sync_first<NORMERS>();
  if (kind < 2) {
    squares = 0.f;
    for (int w = first_warp; w < (kind ? KEY_WARP : QUERY_WARPS); w++) squares += squares_of[w];
  }
  const float scale = rsqrtf(squares / normed + (kind == 2 ? key_eps : eps));
#pragma unroll
  for (int i = 0; i < 8; i++)
    if (chunk * 8 < normed) v[i] = fmaf(v[i] * scale, gain[i], bias[i]);

  if (kind == 0) {
    if (chunk * 8 < RANK) queries[token * (RANK / 8) + chunk] = pack_bf16x8(v);
    return;
  }
  rotation.apply(v);
  if (kind == 2) return Key::write(to, chunk, v);
  Row::write(to, chunk, v);
  if (slot) Row::write(slot, chunk, v);
}
