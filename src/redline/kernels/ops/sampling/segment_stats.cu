// Reduces each segment of the logits to a Summary, with one block per segment. This spreads the
// work over many SMs, so that sample.cu seldom has to read a whole row of logits.
//
// With SHARE the summaries are [rank][read][segment], from `first_rank` on, and the logits start
// with that of `first_id`.
#include "ranking.cuh"

constexpr int THREADS = 256, EACH = SEGMENT / THREADS;

KERNEL(THREADS, 1)
segment_stats(const float* all_logits, const Row* rows, const int* count, const int* read_rows,
              const int* positions, const int* targets, Summary* summaries, int vocab, int pitch,
#if SHARE
              int reads, int first_rank, int first_id,
#endif
              float factor) {
  pdl_release();
#if SHARE
  const int read = blockIdx.x / SHARE_SEGMENTS % reads;
  const int start = (first_rank + blockIdx.x / SHARE_SEGMENTS / reads) * SHARE;
  const int first = start + blockIdx.x % SHARE_SEGMENTS * SEGMENT + threadIdx.x * 4;
  vocab = min(vocab, start + SHARE);
  const float* logits = all_logits + (size_t)read * pitch - first_id;
#else
  const int segments = divide_up(vocab, SEGMENT), read = blockIdx.x / segments;
  const int first = blockIdx.x % segments * SEGMENT + threadIdx.x * 4;
#endif
  pdl_wait();
  if (read >= load_fresh(count)) return;
  auto id_of = [&](int i) { return first + i / 4 * THREADS * 4 + i % 4; };
  float values[EACH];
#if SHARE
#pragma unroll
  for (int i = 0; i < EACH; i++)  // the last share may start at any id
    if (id_of(i) < vocab) values[i] = load_fresh(logits + id_of(i));
#else
#pragma unroll
  for (int i = 0; i < EACH; i += 4)
    if (id_of(i) < vocab) load_floats<4>(values + i, all_logits + (size_t)read * pitch + id_of(i));
#endif
  const Row& row = rows[load_fresh(read_rows + read)];
  const bool samples = load_fresh(targets + read) < 0 && !row.greedy();
  const Noise noise(row, load_fresh(positions + read) + 1);
  auto visit = [&](auto run) {
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (id_of(i) < vocab) run(Ranked{values[i] * factor, id_of(i)});
  };

  Ranked best = Ranked::last();
  visit([&](Ranked r) { best.keep_first(r); });
  best = block_first<THREADS>(best);
  float total = 0.f;
  visit([&](Ranked r) {  // the second term turns any infinity into NaN
    total += fmaf(r.value, 0.f, fast_exp2((r.value - best.value) * LOG2_E));
  });
  total = block_sum<THREADS / 32>(total);
  Ranked winner = {0.f, best.id};
  if (samples) {
    visit([&](Ranked r) { noise.race(winner, r.id, noise.weight(r, best)); });
    winner = block_first<THREADS>(winner);
  }
  if (threadIdx.x > 0) return;
#if SHARE
  const float winner_logit = winner.id < vocab ? load_fresh(logits + winner.id) * factor : 0.f;
  summaries[blockIdx.x] = {best, total, winner.id, winner_logit};
#else
  summaries[blockIdx.x] = {best, total, winner.id};
#endif
}
