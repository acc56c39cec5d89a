// N-gram drafting, with one block per span. It finds the longest earlier repeat of the request's
// last tokens, the latest if there are several, and drafts what followed it. reference.py has the
// rule. It runs after the MTP head's passes, if the step has any, and may replace their drafts.
//
//   SHORTEST_MATCH, LONGEST_MATCH  bounds on a repeat's length, in tokens
//   COPY_MATCH                     the shortest repeat that replaces the head's drafts
#include "drafts.cuh"

constexpr int THREADS = 1024, END_BITS = 27;

KERNEL(THREADS, 1)
ngram(const Header* header, const Span* spans, RowState* rows, const int* page_table,
      const int* history, const int* last_tokens, int pages_per_row) {
  __shared__ int newest[LONGEST_MATCH];
  __shared__ u32 bests[THREADS / 32];
  pdl_wait();
  pdl_release();
  if (blockIdx.x >= load_fresh(&header->spans)) return;
  const Span span = load_record(spans + blockIdx.x);
  const int head_drafts = min(load_fresh(&header->depth), span.draft_slots - 1);
  if (head_drafts == span.draft_slots - 1) return;
  const int position = load_fresh(&rows[span.row].position);
  const int* pages = page_table + (size_t)span.row * pages_per_row;
  auto token_at = [&](int p) {
    return load_fresh(p == position ? last_tokens + span.row : history + slot_of(pages, p));
  };
  if (threadIdx.x < LONGEST_MATCH)
    newest[threadIdx.x] = (int)threadIdx.x <= position ? token_at(position - threadIdx.x) : -1;
  __syncthreads();

  u32 best = 0;  // a match's length in the high bits, and its end in the low bits
  for (int first = 4 * threadIdx.x; first < position; first += 4 * THREADS) {
    const uint4 loaded = load_fresh((const uint4*)(history + slot_of(pages, first)));
    const u32 four[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int end = first + i;
      if (end >= position || (int)four[i] != newest[0]) continue;
      int length = 1;
      while (length < min(LONGEST_MATCH, end + 1) && token_at(end - length) == newest[length])
        length++;
      best = max(best, (u32)length << END_BITS | end);
    }
  }
  best = __reduce_max_sync(ALL_LANES, best);
  if (threadIdx.x % 32 == 0) bests[threadIdx.x / 32] = best;
  __syncthreads();
  best = __reduce_max_sync(ALL_LANES, bests[threadIdx.x % 32]);

  const int length = best >> END_BITS, end = best % (1u << END_BITS);
  const int count = length < SHORTEST_MATCH ? 0 : min(span.draft_slots - 1, 2 * length - 3);
  if (head_drafts && (length < COPY_MATCH || count <= head_drafts)) return;
  if (threadIdx.x == 0) rows[span.row].drafted = count;
  if ((int)threadIdx.x < count)  // a continuation that reaches the end repeats
    rows[span.row].drafts[threadIdx.x] = token_at(end + 1 + threadIdx.x % (position - end));
}
