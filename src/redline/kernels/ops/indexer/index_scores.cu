// The indexer's scores for a round of tokens: Σ weight * relu(query · key) over the heads.
//
// A *run* is up to GROUP consecutive tokens of one request, and an item is 64 keys for a run. Each
// block takes an equal range of the items, and holds one run's queries in shared memory. Four warps
// share an item. Each copies its 16 keys to a stage of its own, and moves them to registers as the
// tensor cores' A operand. The next copy then runs while it multiplies.
//
// Scores are stored as sort keys, padded with zeros to a multiple of 64.
//
//   KEY_*         the keys' format; see cache_rows.cuh
//   RATIO         tokens for each key
//   HEADS         the indexer's heads
//   FRESH         whether the keys that this step made are not settled
//   WARPS         a multiple of four
//   GROUP         1 if no two tokens belong to one request
//   WGMMA_TOKENS  the tokens in one wgmma, one or an even number; 0 uses mma, with the same bits
#include "cache_rows.cuh"
#include "ring.cuh"
#include "scores.cuh"
#include "wgmma.cuh"

typedef RowFormat<KEY_WIDTH, KEY_CODED, KEY_BLOCK, KEY_SCALE_BYTES> Key;
constexpr int THREADS = WARPS * 32, TILES = (HEADS + 7) / 8, ROWS = GROUP * 8 * TILES;
constexpr int WARP_KEYS = 16;  // this many keys are contiguous, at any ratio up to 4
constexpr int ITEM_KEYS = 4 * WARP_KEYS, STAGE_BYTES = WARP_KEYS * Key::BYTES;

// The first lane's value, which the compiler then knows to be the same in all lanes.
template <typename T>
DEVICE T uniform(T value) {
  return __shfl_sync(ALL_LANES, value, 0);
}

// A run's queries and head weights, in shared memory.
struct Queries {
  u8 rows[ROWS * 2 * KEY_WIDTH];       // swizzled, with a row for each token and head
  float weights[GROUP][4][2 * TILES];  // [t] has the heads whose products lane 4 g + t gets

  // A thread loads the same chunk of several heads of one token. `load` follows `rotation`.
  static constexpr int SHARERS = THREADS / Key::CHUNKS / GROUP;
  static DEVICE int own_token() { return threadIdx.x / Key::CHUNKS / SHARERS; }

  DEVICE void load(const uint4* queries, const float* head_weights, const Rotation& rotation) {
    constexpr int PASSES = (8 * TILES + SHARERS - 1) / SHARERS, BATCH = PASSES < 8 ? PASSES : 8;
    constexpr int WEIGHTS = (PASSES + Key::CHUNKS - 1) / Key::CHUNKS;
    const int chunk = threadIdx.x % Key::CHUNKS, own = threadIdx.x % (SHARERS * Key::CHUNKS);
    float given_weights[WEIGHTS];
#pragma unroll
    for (int i = 0; i < WEIGHTS; i++) {
      const int head = own + i * SHARERS * Key::CHUNKS;
      given_weights[i] = head < HEADS ? load_fresh(head_weights + head) : 0.f;
    }
#pragma unroll 1
    for (int first = own / Key::CHUNKS; first < 8 * TILES; first += BATCH * SHARERS) {
      uint4 given[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        given[i] = load_fresh(queries + min(first + i * SHARERS, HEADS - 1) * Key::CHUNKS + chunk);
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (first + i * SHARERS >= 8 * TILES) break;
        const int row = own_token() * 8 * TILES + first + i * SHARERS;
        float v[8];
        unpack_bf16x8(v, given[i]);
        rotation.apply(v);
        // A lane of `Keys` holds a whole chunk, so the words of every four chunks are transposed.
#pragma unroll
        for (int word = 0; word < 4; word++)
          ((u32*)(rows + swizzled<ROWS>(row, chunk / 4 * 4 + word)))[chunk % 4] =
              to_bf16x2(v[2 * word], v[2 * word + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < WEIGHTS; i++) {
      const int head = own + i * SHARERS * Key::CHUNKS;
      if (head < 8 * TILES)
        weights[own_token()][head % 8 / 2][head / 8 * 2 + head % 2] = given_weights[i];
    }
  }

  // Weights one token's products, and adds half of the heads. Lane 4 g + t gets key g + 8 (t % 2).
  DEVICE float half_score(int token, const float* dots) const {
    const int t = threadIdx.x % 4;
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++)
      sums[i % 4 / 2] =
          fmaf(fmaxf(dots[i], 0.f), weights[token][t][i / 4 * 2 + i % 2], sums[i % 4 / 2]);
    return (t % 2 ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, t % 2 ? sums[0] : sums[1], 1);
  }
};

// One warp's keys, in registers.
struct Keys {
  u32 operands[KEY_WIDTH / 16][4];
  float scale;

  static DEVICE int own() { return threadIdx.x % 32 / 4 + threadIdx.x % 2 * 8; }

  DEVICE void load(const u8* keys) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < KEY_WIDTH / 16; i++) {
      const int c = i / 2, r = i % 2;
      const uint4 v = Key::unscaled(keys + (8 * r + g) * Key::BYTES, 4 * c + t);
      u32 *first = operands[2 * c] + r, *second = operands[2 * c + 1] + r;
      first[0] = v.x, first[2] = v.y, second[0] = v.z, second[2] = v.w;
    }
    scale = Key::NARROW ? Key::scale_of(keys + own() * Key::BYTES, 0) : 1.f;
  }

  // A word that depends on everything that `load` read.
  DEVICE u32 any_bits() const {
    u32 any = __float_as_uint(scale);
#pragma unroll
    for (int k = 0; k < KEY_WIDTH / 16; k += Key::NARROW ? 1 : 2)
#pragma unroll
      for (int i = 0; i < (Key::NARROW ? 4 : 2); i++) any |= operands[k][i];
    return any;
  }

  DEVICE float half_score(const Queries& queries, int token) const {
    const int lane = threadIdx.x % 32;
    float dots[4 * TILES] = {};
#pragma unroll
    for (int i = 0; i < KEY_WIDTH / 32 * TILES; i++) {
      const int c = i / TILES, n = i % TILES;
      u32 b[4];
      load_matrices(b, queries.rows + (token * TILES + n) * 1024 +
                           swizzled<ROWS>(lane % 8, 4 * c + lane / 8));
      mma(dots + 4 * n, operands[2 * c], b[0], b[1]);
      mma(dots + 4 * n, operands[2 * c + 1], b[2], b[3]);
    }
    return queries.half_score(token, dots);
  }

  // Calls `report(token, score)` for pairs of tokens. Lane 4 g + t gets the pair's token t / 2.
  template <typename Report>
  DEVICE void score(const Queries& queries, int tokens, Report report) {
    auto finish = [&](int token, float first, float second) {
      const bool upper = threadIdx.x & 2;
      const float other = __shfl_xor_sync(ALL_LANES, upper ? first : second, 2);
      report(token + upper, ((upper ? second : first) + other) * scale);
    };
#if WGMMA_TOKENS
#pragma unroll
    for (int first = 0; first < GROUP; first += WGMMA_TOKENS) {
      if (first >= tokens) break;
      const u64 b = wgmma_descriptor<ROWS>(queries.rows + first * TILES * 1024);
      float dots[WGMMA_TOKENS * TILES * 4];
      pin_all<KEY_WIDTH / 4>(operands[0]);
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < KEY_WIDTH / 16; k++)
        wgmma<WGMMA_TOKENS * TILES * 8, 0>(dots, operands[k], b + k / 4 * ROWS * 8 + k % 4 * 2,
                                           k > 0);
      wgmma_commit();
      wgmma_wait<0>();
      pin_all<WGMMA_TOKENS * TILES * 4>(dots);
#pragma unroll
      for (int i = 0; i < WGMMA_TOKENS; i += 2)
        finish(
            first + i, queries.half_score(first + i, dots + i * TILES * 4),
            WGMMA_TOKENS > 1 ? queries.half_score(first + i + 1, dots + (i + 1) * TILES * 4) : 0.f);
    }
#else
#pragma unroll 1
    for (int i = 0; i < (GROUP > 1 ? tokens : 1); i += 2)
      finish(i, half_score(queries, i),
             GROUP > 1 && i + 1 < tokens ? half_score(queries, i + 1) : 0.f);
#endif
  }
};

struct Run {
  int first, tokens, visible;
};

// The round's tokens, in shared memory.
struct Plan {
  struct Token {
    int row, position;  // the position is -1 if the token needs no scores
    int end;            // the items of all runs that start at or before this token
  }* tokens;
  int count;

  DEVICE int visible_to(int token) const { return (u32)(tokens[token].position + 1) / RATIO; }

  DEVICE bool starts_run(int token) const {
    return token % GROUP == 0 || token == count || tokens[token].row != tokens[token - 1].row;
  }

  DEVICE Run run_at(int first) const {
    Run run = {first};
    do run.visible = max(run.visible, visible_to(first + run.tokens++));
    while (!starts_run(first + run.tokens));
    return run;
  }

  // Returns the number of items. A token that sees at most `top_k` entries needs no scores.
  DEVICE int make(const Tokens& batch, int first_token, int top_k) {
    const int real = load_fresh(batch.count) - first_token;
    for (int i = threadIdx.x; i < count; i += THREADS) {
      const int position = load_fresh(batch.positions + first_token + i);
      tokens[i].row = load_fresh(batch.rows + first_token + i);
      tokens[i].position = i < real && (position + 1) / RATIO > top_k ? position : -1;
    }
    __syncthreads();
    int total = 0;
    for (int i = threadIdx.x; i - (int)threadIdx.x < count; i += THREADS) {
      const int items = i < count && starts_run(i) ? divide_up(run_at(i).visible, ITEM_KEYS) : 0;
      const int before = block_prefix_sum<THREADS>(items, total);
      if (i < count) tokens[i].end = before + items;
    }
    __syncthreads();
    return uniform(total);
  }

  DEVICE Run run_of(int item) const {
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (tokens[middle].end > item)
        high = middle;
      else
        low = middle + 1;
    }
    const Run run = run_at(low);
    return {uniform(run.first), uniform(run.tokens), uniform(run.visible)};
  }
};

// How a step's tokens may be divided into rounds.
struct Rounds {
  int index, capacity, most_tokens;  // `capacity` counts scores

  DEVICE Round enlarged(const Tokens& batch) const {
    __shared__ u32 by_warp[WARPS];
    const int count = load_fresh(batch.count), lane = threadIdx.x % 32;
    u32 last = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += THREADS)
      last = max(last, load_fresh((const u32*)batch.positions + i));
    by_warp[threadIdx.x / 32] = __reduce_max_sync(ALL_LANES, last);
    __syncthreads();
    last = __reduce_max_sync(ALL_LANES, by_warp[lane % WARPS]);
    const int pitch = (last / RATIO / ITEM_KEYS + 1) * ITEM_KEYS;
    const int size = min(capacity / pitch / 16 * 16, most_tokens);
    return {index * size, min(max(count - index * size, 0), size), pitch};
  }
};

KERNEL(THREADS, GROUP == 1 && WARPS * KEY_WIDTH <= 1024 ? 2 : 1)
index_scores(const uint4* all_queries, const float* head_weights, Rotations rotations,
             Tokens tokens, Pool keys, Scores scores, Round given, Rounds rounds, int weight_pitch,
             int top_k) {
  __shared__ u64 barriers[WARPS];
  __shared__ Round round;  // in registers, it would make the main loop spill
  DYNAMIC_SHARED(shared);
  Queries& queries = *(Queries*)shared;
  pdl_release();
  const int warp = warp_index();
  u8* stage = shared + sizeof(Queries) + warp * STAGE_BYTES;
  if (elect_one()) barrier_init(barriers + warp, 1);
  fence_async();
  if (scores.enlarged) given = rounds.enlarged(tokens);
  if (threadIdx.x == 0) round = given;
  Plan plan = {(Plan::Token*)(shared + sizeof(Queries) + WARPS * STAGE_BYTES), given.tokens};
  const int items = plan.make(tokens, given.first_token, top_k),
            share = divide_up(items, gridDim.x);
  const int end = min(items, (int)(blockIdx.x + 1) * share);

  for (int item = blockIdx.x * share, phase = 0; item < end;) {
    plan.count = round.tokens;  // loading it again saves a register
    const Run run = plan.run_of(item);
    const int row = uniform(plan.tokens[run.first].row),
              run_end = uniform(plan.tokens[run.first].end);
    const int run_start = run_end - divide_up(run.visible, ITEM_KEYS);
    int first_key = (item - run_start) * ITEM_KEYS + warp * WARP_KEYS;
    item = min(end, run_end);
    const int end_key = (item - run_start) * ITEM_KEYS;

    // A copy's page is looked up one step before it is needed.
    constexpr int STRIDE = WARPS * WARP_KEYS;
    auto position_of = [&](int key) -> u32 {
      return (min(key, run.visible - 1) & -WARP_KEYS) * RATIO;
    };
    auto page_of = [&](int key) {
      return tokens.page(row, position_of(key) / PAGE_TOKENS + keys.shift);
    };
    auto fetch = [&](int key, u32 page, u64* barrier) {
      if (key >= end_key) return;
      const u8* source = keys.start + (size_t)page * (u32)keys.page_bytes +
                         position_of(key) % PAGE_TOKENS / RATIO * Key::BYTES;
      const u8* next = (const u8*)uniform((u64)source);
      if (elect_one()) {
        barrier_expect(barrier, STAGE_BYTES);
        copy_bulk(stage, next, STAGE_BYTES, barrier,
                  GROUP > 1 ? normal_policy() : streaming_policy());
      }
    };
    const int own = min(Queries::own_token(), run.tokens - 1);
    int first_page = page_of(first_key), page = page_of(first_key + STRIDE);
    const Rotation rotation =
        rotations.of(threadIdx.x % Key::CHUNKS, RATIO == 1 ? 0 : KEY_WIDTH - rotations.dims,
                     max(plan.tokens[run.first + own].position, 0));
    // A request with one token in the step has made at most its last key.
    if (FRESH && (GROUP > 1 || item == run_end)) pdl_wait();
    fetch(first_key, first_page, barriers + warp);

    __syncthreads();
    pdl_wait();
    const size_t token = round.first_token + run.first + own;
    if (Queries::own_token() < run.tokens)
      queries.load(all_queries + token * HEADS * Key::CHUNKS, head_weights + token * weight_pitch,
                   rotation);
    if (WGMMA_TOKENS) fence_async();
    __syncthreads();

    for (; first_key < end_key; first_key += STRIDE, phase ^= 1) {
      Keys own;
      barrier_wait(barriers + warp, phase);
      own.load(stage);
      u64* barrier = after_result(barriers + warp, uniform(own.any_bits()), top_k >> 31);
      fetch(first_key + STRIDE, page, barrier);
      page = page_of(first_key + 2 * STRIDE);
      const int key = first_key + Keys::own();
      const bool sampled = scores.is_sample(key);
      own.score(queries, run.tokens, [&](int i, float score) {
        const int token = run.first + min(i, run.tokens - 1);
        const u32 value = key < plan.visible_to(token) ? sort_key(score) : 0;
        if (i < run.tokens) scores.all[token * round.pitch + key] = value;
        if (i < run.tokens && sampled)
          scores.samples[token * scores.sample_pitch + (key >> scores.shift)] = value;
      });
    }
  }
  if (blockIdx.x < gridDim.x - 1) return;
  pdl_wait();
  for (int i = threadIdx.x; i < round.tokens; i += THREADS) scores.arrivals[i] = 0;
  if (scores.enlarged && threadIdx.x == 0) *scores.enlarged = round;
}
