// Sparse attention in which all heads share each cache row, which is both key and value. It serves
// GLM-5's MLA and DeepSeek-V4's compressed attention. A token attends first to its sliding window,
// if any, and then to the picked entries.
//
// Each stage of a ring has its own warp, which gathers 32 rows into it at a time. The rows and the
// picks are settled. Rows are the tensor cores' wide (A) operand, and up to 16 heads are the narrow
// one. Eight warps compute, in three phases: each scores 16 rows on a quarter of their width; each
// takes the softmax of its own heads; and each accumulates an eighth of the value's width.
//
//   ROW_*          the rows' format; see cache_rows.cuh
//   QUERY_DIM      the width of a head in `queries`. In MLA, a query's start comes from `absorbed`
//   PIECES         whether several blocks share a token's splits, and store them for the merge
//   OWN_POSITIONS  whether `tokens` has the earlier positions at which the picks were made. The
//                  queries are then rotated by `own_positions`
#include "ring.cuh"
#include "splits.cuh"

typedef RowFormat<ROW_WIDTH, ROW_CODED, ROW_BLOCK, ROW_SCALE_BYTES> Row;
constexpr int WARPS = 8, THREADS = WARPS * 32, MAX_STAGES = 4, KEYS = 32;  // must match gpu.py
// PITCH is the bytes of a bf16 row.
constexpr int STEPS = ROW_WIDTH / 64, PITCH = 2 * ROW_WIDTH + 16;
// Bulk copies are aligned to 16 bytes, so an e4m3 row may start 8 bytes into its copy.
constexpr int COPY_BYTES = (Row::BYTES + 15) / 16 * 16;
constexpr int STAGE_PITCH = Row::NARROW ? COPY_BYTES : PITCH,
              STAGE_BYTES = KEYS * STAGE_PITCH + KEYS;
constexpr int SIXTEENS = VALUES / WARPS / 16;
typedef Partial<SIXTEENS> Sums;

struct Staged {
  union {
    // First the queries, later e4m3 rows as bf16.
    u8 rows[(Row::NARROW ? KEYS : BLOCK_HEADS) * PITCH];
    float scores[Row::NARROW ? 1 : 4][BLOCK_HEADS][KEYS + 4];
  };
  float narrow_scores[Row::NARROW ? 4 : 1][BLOCK_HEADS][KEYS + 4];
  u16 weights[BLOCK_HEADS][KEYS + 8];
  float kept[BLOCK_HEADS], top[BLOCK_HEADS], total[BLOCK_HEADS];

  DEVICE float& score(int quarter, int head, int key) {
    return (Row::NARROW ? narrow_scores : scores)[quarter][head][key];
  }
};

// The producer warps' loop. Rows past the last repeat it, so that a stage's stale contents are
// never read.
DEVICE void gather(const HeadTile& head_tile, int first, int end, const Tokens& tokens,
                   const RowRing& window, const Pool& entries, const int* picks, Ring& ring,
                   u8* stages) {
  const int lane = threadIdx.x % 32, own = warp_index() - WARPS;
  for (; first < end; first += KEYS, ring.advance()) {
    if (ring.stage != own) continue;
    const int number = min(first + lane, end - 1) - head_tile.recent;
    const u8* row = WINDOW && number < 0
                        ? window.recent(tokens, head_tile.row, head_tile.window_end + number)
                        : entries.entry(tokens, head_tile.row, head_tile.entry(picks, number));
    u8* stage = stages + ring.stage * STAGE_BYTES;
    const int skew = (size_t)row % 16;
    ring.wait_empty();
    stage[KEYS * STAGE_PITCH + lane] = skew;
    __syncwarp();
    if (lane == 0) barrier_expect(ring.full(), KEYS * COPY_BYTES);
    __syncwarp();
    copy_bulk(stage + lane * STAGE_PITCH, row - skew, COPY_BYTES, ring.full(), normal_policy());
  }
}

// Norms and rotates the queries into shared memory. Each warp takes one head of each tile.
DEVICE void prepare_queries(u8* staged, const uint4* absorbed, const uint4* queries,
                            const HeadTile& head_tile, const Rotations& rotations, float eps,
                            const int* own_positions) {
  constexpr int ROUNDS = (Row::CHUNKS + 31) / 32;  // the rotated chunks are in the last
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int position =
      OWN_POSITIONS ? load_fresh(own_positions + head_tile.token) : head_tile.position;
  const Rotation rotation =
      rotations.of(ROUNDS * 32 - 32 + lane, ROW_WIDTH - rotations.dims, position);
  pdl_wait();
  uint4 given[TILES][ROUNDS] = {};
#pragma unroll
  for (int i = 0; i < TILES * ROUNDS; i++) {
    const int n = i / ROUNDS, chunk = i % ROUNDS * 32 + lane;
    const size_t head =
        (size_t)head_tile.token * HEADS + min(head_tile.first_head + 8 * n + warp, HEADS - 1);
    const uint4* from = !WINDOW && chunk < VALUES / 8
                            ? absorbed + head * (VALUES / 8)
                            : queries + (head + 1) * (QUERY_DIM / 8) - Row::CHUNKS;
    if (chunk < Row::CHUNKS) given[n][i % ROUNDS] = load_fresh(from + chunk);
  }
#pragma unroll
  for (int n = 0; n < TILES; n++) {
    float v[ROUNDS][8], squares = 0.f;
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) unpack_bf16x8(v[round], given[n][round]);
#pragma unroll
    for (int i = 0; i < ROUNDS * 8; i++) squares = fmaf(v[i / 8][i % 8], v[i / 8][i % 8], squares);
    const float scale = WINDOW ? rsqrtf(fmaf(lanes_sum(squares), 1.f / ROW_WIDTH, eps)) : 1.f;
#pragma unroll
    for (int i = 0; i < ROUNDS * 8; i++) v[i / 8][i % 8] *= scale;
    rotation.apply(v[ROUNDS - 1]);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++)
      if (round * 32 + lane < Row::CHUNKS)
        ((uint4*)(staged + (8 * n + warp) * PITCH))[round * 32 + lane] = pack_bf16x8(v[round]);
  }
}

DEVICE void attend_split(Sums* out, const u32 (*q)[TILES][2], Staged& staged, Ring& ring,
                         const u8* stages, int keys, float scale) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  // The softmax of heads `warp` and `warp + 8`. Each lane holds a part of each total.
  float top[TILES], total[TILES] = {};
#pragma unroll
  for (int n = 0; n < TILES; n++) top[n] = -1e30f, out[n] = {};
  for (; keys > 0; keys -= KEYS) {
    const u8* rows = stages + ring.stage * STAGE_BYTES;
    ring.wait_full();
    if constexpr (Row::NARROW) {
      sync_first<THREADS>();
      for (int i = threadIdx.x; i < KEYS * Row::CHUNKS; i += THREADS) {
        const int key = i / Row::CHUNKS, chunk = i % Row::CHUNKS;
        const u8* row = rows + key * STAGE_PITCH + rows[KEYS * STAGE_PITCH + key];
        ((uint4*)(staged.rows + key * PITCH))[chunk] = Row::read(row, chunk);
      }
      release_stage(ring.empty());
      rows = staged.rows;
      sync_first<THREADS>();
    }

    float scores[TILES][4] = {};
#pragma unroll
    for (int k = 0; k < STEPS; k++) {
      u32 a[4];
      load_matrices(a, rows + (warp % 2 * 16 + lane % 16) * PITCH + (warp / 2 * STEPS + k) * 32 +
                           lane / 16 * 16);
#pragma unroll
      for (int n = 0; n < TILES; n++) mma(scores[n], a, q[k][n][0], q[k][n][1]);
    }
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++)
      staged.score(warp / 2, i / 4 * 8 + 2 * t + i % 2, warp % 2 * 16 + g + i / 2 % 2 * 8) =
          scores[i / 4][i % 4];
    sync_first<THREADS>();

#pragma unroll
    for (int n = 0; n < TILES; n++) {
      const int head = 8 * n + warp;
      float score = 0.f;
#pragma unroll
      for (int quarter = 0; quarter < 4; quarter++) score += staged.score(quarter, head, lane);
      score = lane < keys ? score * scale : minus_infinity();
      const float new_top = fmaxf(top[n], lanes_max(score));
      const float kept = fast_exp2(top[n] - new_top), weight = fast_exp2(score - new_top);
      top[n] = new_top, total[n] = fmaf(total[n], kept, weight);
      staged.weights[head][lane] = to_bf16x2(weight, 0.f), staged.kept[head] = kept;
      if (keys <= KEYS) staged.top[head] = new_top, staged.total[head] = lanes_sum(total[n]);
    }
    sync_first<THREADS>();

    u32 weights[TILES][4];
#pragma unroll
    for (int n = 0; n < TILES; n++) {
      load_matrices(weights[n], staged.weights[8 * n + lane % 8] + lane / 8 * 8);
#pragma unroll
      for (int i = 0; i < 16; i++)
        out[n].averages[i / 4].sums[i % 4] *= staged.kept[8 * n + 2 * t + i % 2];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int m = i % 4, half = i / 4;
      u32 a[4];
      load_matrices_transposed(a, rows + (half * 16 + lane / 16 * 8 + lane % 8) * PITCH +
                                      (warp * 64 + m * 16 + lane / 8 % 2 * 8) * 2);
#pragma unroll
      for (int n = 0; n < TILES; n++)
        mma(out[n].averages[m].sums, a, weights[n][2 * half], weights[n][2 * half + 1]);
    }
    if constexpr (!Row::NARROW) release_stage(ring.empty());
    ring.advance();
  }
#pragma unroll
  for (int h = 0; h < 2 * TILES; h++) {
    const int head = h / 2 * 8 + 2 * t + h % 2;
    out[h / 2].stats[h % 2] = {staged.top[head], staged.total[head]};
  }
}

DEVICE void store(Stored* all_stored, int index, int split, const Sums* sums) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < TILES; n++) {
    Stored& stored = all_stored[stored_index(index, n, split)];
#pragma unroll
    for (int m = 0; m < SIXTEENS; m++)
      stored.averages[threadIdx.x / 32 * SIXTEENS + m][lane] = sums[n].averages[m];
    if (threadIdx.x < 4)
      stored.stats[2 * lane] = sums[n].stats[0], stored.stats[2 * lane + 1] = sums[n].stats[1];
  }
}

KERNEL(THREADS + 32 * MAX_STAGES, 1)
sparse_attention(const uint4* absorbed, const uint4* queries, const int* picks, const float* sinks,
                 Rotations rotations, Tokens tokens, RowRing window, Pool entries, Stored* stored,
                 u16* out, int ratio, int top_k, int pieces, float scale, float eps,
                 int stage_count, const int* own_positions) {
  DYNAMIC_SHARED(stages);
  Staged& staged = *(Staged*)(stages + stage_count * STAGE_BYTES);
  Ring ring(&staged + 1, stage_count);
  ring.init(1, WARPS);
  pdl_release();
  const int lane = threadIdx.x % 32, warp = warp_index(),
            head_tiles = load_fresh(tokens.count) * PARTS;
  if (!PIECES) pieces = 1;

  for (int item = blockIdx.x; item < head_tiles * pieces; item += gridDim.x) {
    const int index = item / pieces, piece = item % pieces;
    const HeadTile head_tile(index, tokens, ratio, top_k);
    const int first = head_tile.first_split(piece, pieces),
              end = head_tile.first_split(piece + 1, pieces);
    if (first == end) continue;
    if (warp >= WARPS) {
      gather(head_tile, head_tile.first_key(first), head_tile.first_key(end), tokens, window,
             entries, picks ? picks + (size_t)head_tile.token * top_k : nullptr, ring, stages);
      continue;
    }

    Sums result[TILES] = {}, next[TILES];
#pragma unroll
    for (int h = 0; h < 2 * TILES; h++) {
      const int head = min(head_tile.first_head + h / 2 * 8 + lane % 4 * 2 + h % 2, HEADS - 1);
      result[h / 2].stats[h % 2] =
          WINDOW ? SoftmaxStats{load_fresh(sinks + head) * LOG2_E, 1.f} : SoftmaxStats{-1e30f, 0.f};
    }
    sync_first<THREADS>();
    prepare_queries(staged.rows, absorbed, queries, head_tile, rotations, eps, own_positions);
    sync_first<THREADS>();
    u32 q[STEPS][TILES][2];
#pragma unroll
    for (int i = 0; i < STEPS * TILES * 2; i++) {
      const int k = i / (2 * TILES), n = i / 2 % TILES;
      q[k][n][i % 2] = *(const u32*)(staged.rows + (8 * n + lane / 4) * PITCH +
                                     (warp / 2 * STEPS + k) * 32 + i % 2 * 16 + lane % 4 * 4);
    }
    sync_first<THREADS>();

    for (int split = first; split < end; split++) {
      attend_split(next, q, staged, ring, stages,
                   head_tile.first_key(split + 1) - head_tile.first_key(split), scale * LOG2_E);
      if (piece) {
        store(stored, index, split, next);
      } else {
#pragma unroll
        for (int n = 0; n < TILES; n++) result[n].merge(next[n]);
      }
    }
    if constexpr (PIECES) {
      if (!piece) store(stored, index, end - 1, result);
    } else {
#pragma unroll
      for (int n = 0; n < TILES; n++)
        result[n].write(out, head_tile, n, warp * SIXTEENS * 16, rotations);
    }
  }
  if (blockIdx.x == 0) pdl_wait();
}
