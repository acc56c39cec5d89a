// Attention in which all heads share each row, as key and as value: a window, and then entries.
//
// One warp gathers rows into a ring, 32 at a time. Rows are the tensor cores' wide operand and up
// to 16 heads the narrow one. Eight warps each score 16 rows on a quarter of the width; then each
// takes the softmax of its heads; then each adds an eighth of the value's width.
//
// The order of the sums depends only on how many rows a token sees, which fixes the splits. It
// makes no difference whether one block folds them all, or several store them and the last folds
// those.
//
//   ROW_*      the format
//   HEADS
//   QUERY_DIM  of a head in `queries`
//   WINDOW     positions; 0 for GLM-5, whose queries start with `absorbed`
#include "ring.cuh"
#include "rows.cuh"

typedef RowFormat<ROW_WIDTH, ROW_CODED, ROW_BLOCK, ROW_SCALE_BYTES> Row;
constexpr int WARPS = 8, THREADS = WARPS * 32, KEYS = 32, VALUES = 512;
constexpr int TILES = HEADS > 8 ? 2 : 1, BLOCK_HEADS = 8 * TILES;
constexpr int PARTS = (HEADS + BLOCK_HEADS - 1) / BLOCK_HEADS, STEPS = ROW_WIDTH / 64;
constexpr int SPLIT_KEYS = 128, MAX_SPLITS = 20;  // gpu.py
constexpr int PITCH = 2 * ROW_WIDTH + 16;         // of a row in bf16
// A row of e4m3 may start 8 bytes into a copy.
constexpr int COPY_BYTES = (Row::BYTES + 15) / 16 * 16;
constexpr int STAGE_PITCH = Row::NARROW ? COPY_BYTES : PITCH,
              STAGE_BYTES = KEYS * STAGE_PITCH + KEYS;
constexpr int SUMS = VALUES / WARPS / 16 * TILES * 4, PARTIAL_FLOATS = (SUMS + 4 * TILES) * THREADS;

struct Staged {
  union {
    u8 rows[(Row::NARROW ? KEYS : BLOCK_HEADS) * PITCH];  // the queries, and then widened rows
    float scores[Row::NARROW ? 1 : 4][BLOCK_HEADS][KEYS + 4];
  };
  float narrow_scores[Row::NARROW ? 4 : 1][BLOCK_HEADS][KEYS + 4];
  u16 weights[BLOCK_HEADS][KEYS + 8];
  float kept[BLOCK_HEADS], top[BLOCK_HEADS], total[BLOCK_HEADS];

  DEVICE float& score(int quarter, int head, int key) {
    return (Row::NARROW ? narrow_scores : scores)[quarter][head][key];
  }
};

// Some of a token's splits, for a tile of heads.
struct Item {
  int token, part, row, position;
  int recent, keys;  // rows of the window, and in all
  int split_keys, splits, first_split, end_split;

  DEVICE int end_of(int split) const { return min(keys, (split + 1) * split_keys); }
};

// An unnormalized softmax average, in powers of two. sums[m][n][i] is value 64 w + 16 m + g + 8 (i
// / 2) of head 8 n + 2 t + i % 2.
struct Partial {
  float sums[VALUES / WARPS / 16][TILES][4], heads[TILES][2][2];  // each head's top, and its total

  DEVICE void fold(const Partial& next) {
#pragma unroll
    for (int h = 0; h < 2 * TILES; h++) {
      float* own = heads[h / 2][h % 2];
      const float* other = next.heads[h / 2][h % 2];
      const float both = fmaxf(own[0], other[0]);
      const float mine = fast_exp2(own[0] - both), theirs = fast_exp2(other[0] - both);
      own[0] = both, own[1] = fmaf(own[1], mine, other[1] * theirs);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        float& sum = sums[i / 2][h / 2][i % 2 * 2 + h % 2];
        sum = fmaf(sum, mine, next.sums[i / 2][h / 2][i % 2 * 2 + h % 2] * theirs);
      }
    }
  }

  DEVICE void store(float* to) const {
#pragma unroll
    for (int i = 0; i < PARTIAL_FLOATS / THREADS; i += 4)
      store_floats<4>(to + i * THREADS + 4 * threadIdx.x, (const float*)this + i);
  }

  DEVICE void load(const float* from) {
#pragma unroll
    for (int i = 0; i < PARTIAL_FLOATS / THREADS; i += 4)
      load_floats<4>((float*)this + i, from + i * THREADS + 4 * threadIdx.x);
  }
};

// Keys past the last repeat it, so that a stage's stale contents are never read.
DEVICE void gather(const Item& item, const Tokens& tokens, const RowRing& window,
                   const Pool& entries, const int* picks, Ring& ring, u8* stages) {
  const int lane = threadIdx.x % 32, end = item.end_of(item.end_split - 1);
  for (int first = item.first_split * item.split_keys; first < end; first += SPLIT_KEYS) {
    const u8* rows[SPLIT_KEYS / KEYS];
    int numbers[SPLIT_KEYS / KEYS];
#pragma unroll
    for (int i = 0; i < SPLIT_KEYS / KEYS; i++) {
      const int number = min(first + i * KEYS + lane, end - 1) - item.recent;
      numbers[i] = picks && number >= 0 ? load_fresh(picks + number) : number;
    }
#pragma unroll
    for (int i = 0; i < SPLIT_KEYS / KEYS; i++)
      rows[i] = WINDOW && numbers[i] < 0
                    ? window.recent(tokens, item.row, item.position + 1 + numbers[i])
                    : entries.entry(tokens, item.row, numbers[i]);
#pragma unroll
    for (int i = 0; i < SPLIT_KEYS / KEYS; i++) {
      if (first + i * KEYS >= end) break;
      u8* stage = stages + ring.stage * STAGE_BYTES;
      const int skew = (size_t)rows[i] % 16;
      ring.wait_empty();
      stage[KEYS * STAGE_PITCH + lane] = skew;
      __syncwarp();
      if (lane == 0) barrier_expect(ring.full(), KEYS * COPY_BYTES);
      __syncwarp();
      copy_bulk(stage + lane * STAGE_PITCH, rows[i] - skew, COPY_BYTES, ring.full(),
                normal_policy());
      ring.advance();
    }
  }
}

// Leaves a head in shared memory. By a warp.
DEVICE void prepare_query(uint4* to, const uint4* absorbed, const uint4* query,
                          const Rotations& rotations, int position, float eps) {
  constexpr int ROUNDS = (Row::CHUNKS + 31) / 32;
  float v[ROUNDS][8] = {}, squares = 0.f;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const int chunk = round * 32 + threadIdx.x % 32;
    const uint4* from = !WINDOW && chunk < VALUES / 8 ? absorbed + chunk
                                                      : query + QUERY_DIM / 8 - Row::CHUNKS + chunk;
    if (chunk < Row::CHUNKS) unpack_bf16x8(v[round], load_fresh(from));
  }
#pragma unroll
  for (int i = 0; i < ROUNDS * 8; i++) squares = fmaf(v[i / 8][i % 8], v[i / 8][i % 8], squares);
  const float scale = WINDOW ? rsqrtf(fmaf(lanes_sum(squares), 1.f / ROW_WIDTH, eps)) : 1.f;
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const int chunk = round * 32 + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 8; i++) v[round][i] *= scale;
    rotations.turn(v[round], chunk, ROW_WIDTH - rotations.dims, position);
    if (chunk < Row::CHUNKS) to[chunk] = pack_bf16x8(v[round]);
  }
}

DEVICE void attend_split(Partial& out, const u32 (*q)[TILES][2], Staged& staged, Ring& ring,
                         const u8* stages, int keys, float scale) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
  float top[TILES],
      total[TILES] = {};  // of heads warp and warp + 8; each lane has a part of a total
#pragma unroll
  for (int n = 0; n < TILES; n++) top[n] = -1e30f;
  out = {};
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
      for (int i = 0; i < 16; i++) out.sums[i / 4][n][i % 4] *= staged.kept[8 * n + 2 * t + i % 2];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int m = i % 4, half = i / 4;
      u32 a[4];
      load_matrices_transposed(a, rows + (half * 16 + lane / 16 * 8 + lane % 8) * PITCH +
                                      (warp * 64 + m * 16 + lane / 8 % 2 * 8) * 2);
#pragma unroll
      for (int n = 0; n < TILES; n++)
        mma(out.sums[m][n], a, weights[n][2 * half], weights[n][2 * half + 1]);
    }
    if constexpr (!Row::NARROW) release_stage(ring.empty());
    ring.advance();
  }
#pragma unroll
  for (int h = 0; h < 2 * TILES; h++) {
    const int head = h / 2 * 8 + 2 * t + h % 2;
    out.heads[h / 2][h % 2][0] = staged.top[head], out.heads[h / 2][h % 2][1] = staged.total[head];
  }
}

DEVICE void write_result(u16* out, Partial& result, const Item& item, const Rotations& rotations) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
#pragma unroll
  for (int i = 0; i < 8 * TILES; i++) {
    const int m = i % 4, half = i / 4 % 2, n = i / 8;
    const int first = threadIdx.x / 32 * 64 + 16 * m + 8 * half;
    float v[2];
#pragma unroll
    for (int j = 0; j < 2; j++)
      v[j] = result.sums[m][n][2 * half + j] * fast_reciprocal(result.heads[n][j][1]);
    const int turned = first - (VALUES - rotations.dims);
    if (WINDOW && turned >= 0) {  // back, by the token's own position
      const float* angle =
          rotations.table + (size_t)item.position * rotations.dims + (turned + g) / 2;
      const float cos = angle[0], sin = angle[rotations.dims / 2] * (g % 2 ? -1.f : 1.f);
#pragma unroll
      for (int j = 0; j < 2; j++) v[j] = fmaf(v[j], cos, __shfl_xor_sync(ALL_LANES, v[j], 4) * sin);
    }
    const u32 pair = transpose_matrix(to_bf16x2(v[0], v[1]));
    const int head = item.part * BLOCK_HEADS + 8 * n + g;
    if (head < HEADS)
      *(u32*)(out + ((size_t)item.token * HEADS + head) * VALUES + first + 2 * t) = pair;
  }
}

KERNEL(THREADS + 32, 1)
attend(const uint4* absorbed, const uint4* queries, const int* picks, const float* sinks,
       Rotations rotations, Tokens tokens, RowRing window, Pool entries, float* partials,
       int* arrivals, u16* out, int most, float scale, float eps, int stage_count) {
  DYNAMIC_SHARED(stages);
  Staged& staged = *(Staged*)(stages + stage_count * STAGE_BYTES);
  Ring ring(&staged + 1, stage_count);
  ring.init(1, WARPS);
  pdl_release();
  const int lane = threadIdx.x % 32, warp = warp_index(), units = load_fresh(tokens.count) * PARTS;
  const int pieces = min(MAX_SPLITS, max(1, (int)gridDim.x / max(units, 1)));
  pdl_wait();

  for (int index = blockIdx.x; index < units * pieces; index += gridDim.x) {
    const int unit = index / pieces, piece = index % pieces;
    Item item = {unit / PARTS, unit % PARTS};
    item.row = load_fresh(tokens.rows + item.token);
    item.position = load_fresh(tokens.positions + item.token);
    const int visible = entries.start ? (item.position + 1) / entries.ratio : 0;
    item.recent = min(item.position + 1, WINDOW);
    item.keys = item.recent + (picks ? min(visible, most) : visible);
    item.split_keys = divide_up(item.keys, SPLIT_KEYS * MAX_SPLITS) * SPLIT_KEYS;
    item.splits = divide_up(item.keys, item.split_keys);
    item.first_split = item.splits * piece / pieces;
    item.end_split = item.splits * (piece + 1) / pieces;
    const int mine = item.end_split - item.first_split;
    if (!mine) continue;
    if (warp == WARPS) {
      gather(item, tokens, window, entries, picks ? picks + (size_t)item.token * most : nullptr,
             ring, stages);
      continue;
    }

    sync_first<THREADS>();
#pragma unroll
    for (int n = 0; n < TILES; n++) {
      const size_t head =
          (size_t)item.token * HEADS + min(item.part * BLOCK_HEADS + 8 * n + warp, HEADS - 1);
      prepare_query((uint4*)(staged.rows + (8 * n + warp) * PITCH), absorbed + head * (VALUES / 8),
                    queries + head * (QUERY_DIM / 8), rotations, item.position, eps);
    }
    sync_first<THREADS>();
    u32 q[STEPS][TILES][2];
#pragma unroll
    for (int i = 0; i < STEPS * TILES * 2; i++) {
      const int k = i / (2 * TILES), n = i / 2 % TILES;
      q[k][n][i % 2] = *(const u32*)(staged.rows + (8 * n + lane / 4) * PITCH +
                                     (warp / 2 * STEPS + k) * 32 + i % 2 * 16 + lane % 4 * 4);
    }
    sync_first<THREADS>();

    Partial result = {}, next;
#pragma unroll
    for (int h = 0; h < 2 * TILES; h++) {
      const int head = min(item.part * BLOCK_HEADS + h / 2 * 8 + lane % 4 * 2 + h % 2, HEADS - 1);
      result.heads[h / 2][h % 2][0] = WINDOW ? sinks[head] * LOG2_E : -1e30f;
      result.heads[h / 2][h % 2][1] = WINDOW > 0;
    }
    float* stored = partials + (size_t)unit * MAX_SPLITS * PARTIAL_FLOATS;
    for (int split = item.first_split; split < item.end_split; split++) {
      attend_split(next, q, staged, ring, stages, item.end_of(split) - split * item.split_keys,
                   scale * LOG2_E);
      if (mine == item.splits)
        result.fold(next);
      else
        next.store(stored + split * PARTIAL_FLOATS);
    }
    if (mine < item.splits) {
      sync_first<THREADS>();
      if (!arrive_last<THREADS>(arrivals + unit, mine, item.splits)) continue;
      constexpr int AT_ONCE = 6 / TILES;  // loads in flight
      for (int split = 0; split < item.splits; split += AT_ONCE) {
        Partial parts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
          parts[i].load(stored + min(split + i, item.splits - 1) * PARTIAL_FLOATS);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
          if (split + i < item.splits) result.fold(parts[i]);
      }
    }
    write_result(out, result, item, rotations);
  }
}
