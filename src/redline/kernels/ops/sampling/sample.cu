// Logprobs, penalties and sampling, with one block per row of logits. spec/sampling.py states the
// rules.
//
// Nothing is sorted. The candidate is the token with the largest logit / temperature + noise. The
// tokens that rank above it then show whether top-k or top-p excludes it. If so, all tokens below
// it are excluded too, and the search is repeated among those above it, with the same noise. This
// ends at the allowed token with the largest noisy logit, usually in the first round.
//
// segment_stats.cu has already done the first round for each segment. Its results are used unless
// penalties or biases change the logits, or a mask forbids the best token or that round's winner.
// With SHARE, the logits may be null if no row needs more than those results; see
// `needs_all_logits` in sampling_rows.py.
//
//   MAX_TOP_LOGPROBS
#include "ranking.cuh"

constexpr int THREADS = 1024, NOT_FINITE = -1;

// A row of logits, padded to a multiple of four. A thread owns every THREADS-th run of four. With
// MASKED, `visit` skips the tokens that the mask forbids.
template <bool MASKED>
struct LogitsRow {
  const float* values;
  int vocab;
  float factor;
  const u32* mask;

  DEVICE float at(int id) const { return load_fresh(values + id) * factor; }
  DEVICE u32 allowed_from(int id) const {
    return MASKED ? load_fresh(mask + id / 32) >> id % 32 : ~0u;
  }
  DEVICE bool allows(int id) const { return allowed_from(id) & 1; }

  template <typename Visit>
  DEVICE void visit(Visit run, int first = threadIdx.x, int stride = THREADS) const {
    constexpr int AT_ONCE = 4;  // loads in flight
    for (int base = first * 4; base < vocab; base += AT_ONCE * stride * 4) {
      float v[AT_ONCE][4];
      u32 allowed[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
        if (const int id = base + i * stride * 4; id < vocab)
          load_floats<4>(v[i], values + id), allowed[i] = allowed_from(id);
#pragma unroll
      for (int i = 0; i < AT_ONCE * 4; i++) {
        const int id = base + i / 4 * stride * 4 + i % 4;
        if (id < vocab && allowed[i / 4] >> i % 4 & 1) run(Ranked{v[i / 4][i % 4] * factor, id});
      }
    }
  }

  // The best of this thread's tokens.
  DEVICE Ranked first() const {
    Ranked best = Ranked::last();
    visit([&](Ranked r) { best.keep_first(r); });
    return best;
  }
};

using Logits = LogitsRow<false>;

// One read's results from segment_stats.cu.
struct Summaries {
  const Summary* first;
  int count;

#if SHARE
  DEVICE Summaries(const Summary* all, int read, int vocab)
      : first(all + read * SHARE_SEGMENTS),
        count(vocab / SHARE * SHARE_SEGMENTS + divide_up(vocab % SHARE, SEGMENT)) {}
  DEVICE const Summary& operator[](int i) const {
    return first[i / SHARE_SEGMENTS * gridDim.x * SHARE_SEGMENTS + i % SHARE_SEGMENTS];
  }
  // The logit of a token that is its segment's best or its winner.
  DEVICE float logit(const Logits&, int id) const {
    const Summary& own = (*this)[id / SHARE * SHARE_SEGMENTS + id % SHARE / SEGMENT];
    return load_fresh(load_fresh(&own.best.id) == id ? &own.best.value : &own.winner_logit);
  }
#else
  DEVICE Summaries(const Summary* all, int read, int vocab)
      : first(all + read * divide_up(vocab, SEGMENT)), count(divide_up(vocab, SEGMENT)) {}
  DEVICE const Summary& operator[](int i) const { return first[i]; }
  DEVICE float logit(const Logits& logits, int id) const { return logits.at(id); }
#endif
};

// `best` is the best allowed token. `is_summarized` says that `summaries` are of these logits, and
// have the same best token.
template <bool MASKED>
DEVICE int sample_token(const LogitsRow<MASKED>& logits, Ranked best, const Row& row, int position,
                        const Summaries& summaries, bool is_summarized) {
  if (row.greedy()) return best.id;
  const Noise noise(row, position);
  const float min_p = row.min_p;
  const int top_k = row.top_k > 0 ? row.top_k : logits.vocab;

  for (Ranked excluded = Ranked::last();; is_summarized = false) {
    Ranked winner = {0.f, best.id};
    auto enter = [&](Ranked r) {
      const float weight = noise.weight(r, best);
      if (r.before(excluded) && weight >= min_p) noise.race(winner, r.id, weight);
    };
    if (is_summarized && min_p == 0.f) {
      for (int i = threadIdx.x; i < summaries.count; i += THREADS) {
        const int id = load_fresh(&summaries[i].winner);
        enter({summaries.logit({logits.values, logits.vocab, logits.factor}, id), id});
      }
    } else {
      logits.visit(enter);
    }
    winner = block_first<THREADS>(winner);
    // The winner among all tokens also wins among the allowed ones, if it is one of them.
    if (!logits.allows(winner.id)) continue;
    if (winner.id == best.id || (top_k >= logits.vocab && row.top_p >= 1.f)) return winner.id;

    excluded = {logits.at(winner.id), winner.id};
    float above = 0.f, mass_above = 0.f, mass = 0.f;
    logits.visit([&](Ranked r) {
      const float weight = noise.weight(r, best);
      mass += weight;
      if (r.before(excluded)) above += 1.f, mass_above += weight;
    });
    above = block_sum<THREADS / 32>(above);
    mass_above = block_sum<THREADS / 32>(mass_above), mass = block_sum<THREADS / 32>(mass);
    if (above < top_k && (row.top_p >= 1.f || mass_above < row.top_p * mass)) return winner.id;
  }
}

// Writes the logits to `scratch` with the row's penalties, biases, bans and any mask applied.
DEVICE void adjust(float* scratch, const Logits& logits, const Row& row, int position, bool banned,
                   const int* pages, const int* history, const u32* mask) {
  int* counts = (int*)scratch;
  for (int id = threadIdx.x; id < logits.vocab; id += THREADS) counts[id] = 0;
  __syncthreads();
  for (int p = row.prompt_length + threadIdx.x; p < position; p += THREADS) {
    const int slot = load_fresh(pages + p / PAGE_TOKENS) * PAGE_TOKENS + p % PAGE_TOKENS;
    atomicAdd(counts + load_fresh(history + slot), 1);
  }
  __syncthreads();
  logits.visit([&](Ranked r) {
    if (const int count = load_fresh(counts + r.id)) {
      r.value = r.value > 0.f ? r.value / row.repetition_penalty : r.value * row.repetition_penalty;
      r.value -= fmaf(count, row.frequency_penalty, row.presence_penalty);
    }
    const bool allowed = !mask || (load_fresh(mask + r.id / 32) >> r.id % 32 & 1);
    scratch[r.id] = allowed ? fminf(r.value, 3e38f) : minus_infinity();
  });
  __syncthreads();
  for (int i = threadIdx.x; i < row.bias_count; i += THREADS)
    scratch[row.bias_ids[i]] = load_fresh(scratch + row.bias_ids[i]) + row.bias_values[i];
  __syncthreads();
  for (int i = threadIdx.x; banned && i < row.stop_count; i += THREADS)
    scratch[row.stop_ids[i]] = minus_infinity();
  __syncthreads();
}

KERNEL(THREADS, 1)
sample(const float* all_logits, const Summary* all_summaries, float* all_scratch, const Row* rows,
       const int* count, const int* read_rows, const int* positions, const int* targets,
       const int* page_table, const int* history, int* last_tokens, int* tokens, float* logprobs,
       int* top_ids, float* top_logprobs, float* probe_logprobs, const u32* masks, int vocab,
       int pitch, int pages_per_row, float factor) {
  pdl_wait();
  pdl_release();
  const int read = blockIdx.x;
  if (read >= load_fresh(count)) return;
  const int row_index = load_fresh(read_rows + read), position = load_fresh(positions + read) + 1;
  const int target = load_fresh(targets + read);
  const Row& row = rows[row_index];
  const Logits raw = {all_logits + (size_t)read * pitch, vocab, factor};

  const Summaries summaries(all_summaries, read, vocab);
  const int segments = summaries.count;
  auto best_of = [&](int i) {
    return Ranked{load_fresh(&summaries[i].best.value), load_fresh(&summaries[i].best.id)};
  };
  Ranked best = Ranked::last();
  for (int i = threadIdx.x; i < segments; i += THREADS) best.keep_first(best_of(i));
  best = block_first<THREADS>(best);
  float total = 0.f;
  for (int i = threadIdx.x; i < segments; i += THREADS)
    total += load_fresh(&summaries[i].total) * fast_exp2((best_of(i).value - best.value) * LOG2_E);
  const float log_total = logf(block_sum<THREADS / 32>(total));
  auto logprob = [&](float logit) { return logit - best.value - log_total; };
  if (log_total != log_total) {
    if (threadIdx.x > 0) return;
    tokens[read] = NOT_FINITE, logprobs[read] = log_total;
    if (target < 0) last_tokens[row_index] = 0;
    return;
  }

  if (threadIdx.x < row.probe_count)
    probe_logprobs[read * MAX_PROBES + threadIdx.x] = logprob(raw.at(row.probe_ids[threadIdx.x]));
  Ranked mine = row.top_logprobs ? raw.first() : best;
  for (int rank = 0; rank < min(row.top_logprobs, vocab); rank++) {
    const Ranked taken = block_first<THREADS>(mine);
    if (threadIdx.x == 0) {
      top_ids[read * MAX_TOP_LOGPROBS + rank] = taken.id;
      top_logprobs[read * MAX_TOP_LOGPROBS + rank] = logprob(taken.value);
    }
    // Only the thread that owned this token needs a new candidate, and its whole warp searches for
    // one.
    const int owner = taken.id / 4 % THREADS;
    if (threadIdx.x / 32 != owner / 32) continue;
    Ranked next = Ranked::last();
    raw.visit(
        [&](Ranked r) {
          if (taken.before(r)) next.keep_first(r);
        },
        owner + threadIdx.x % 32 * THREADS, 32 * THREADS);
    next = lanes_first(next);
    if (threadIdx.x == owner) mine = next;
  }

  int token = target;
  if (target < 0) {
    const bool banned = row.stop_count && position - row.prompt_length < row.min_new_tokens;
    const u32* mask = masks && row.masked ? masks + read * divide_up(vocab, 32) : nullptr;
    if (banned || row.bias_count || row.repetition_penalty != 1.f ||
        row.frequency_penalty != 0.f || row.presence_penalty != 0.f) {
      float* scratch = all_scratch + (size_t)read * pitch;
      adjust(scratch, raw, row, position, banned, page_table + (size_t)row_index * pages_per_row,
             history, mask);
      const Logits adjusted = {scratch, vocab, 1.f};
      const Ranked top = block_first<THREADS>(adjusted.first());
      token = sample_token(adjusted, top, row, position, summaries, false);
    } else if (mask) {
      const LogitsRow<true> allowed = {raw.values, vocab, factor, mask};
      const bool keeps_best = allowed.allows(best.id);
      const Ranked top = keeps_best ? best : block_first<THREADS>(allowed.first());
      // No grammar's mask is empty, but the search would never end with one.
      if (top.id == NO_TOKEN) token = 0;
      else token = sample_token(allowed, top, row, position, summaries, keeps_best);
    } else {
      token = sample_token(raw, best, row, position, summaries, true);
    }
  }
  if (threadIdx.x == 0) {
    tokens[read] = token;
    logprobs[read] = logprob(all_logits ? raw.at(token) : summaries.logit(raw, token));
    if (target < 0) last_tokens[row_index] = token;
  }
}
