// Rewrites the batch's DECODE spans, which are its last tokens, as they will really run. It moves
// them to their true positions, inserts their drafts, and drops the slots that got no draft. It
// runs as one block.
//
//   TOKENS  the places in an entry of attention's work list
#include "drafts.cuh"
#include "runs.cuh"
#include "work.cuh"

constexpr int THREADS = 1024;

KERNEL(THREADS, 1)
insert_drafts(const Header* header, const Span* spans, RowState* rows, TokenLocation* locations,
              const int* page_table, const int* last_tokens, int* count, int* ids, int* token_rows,
              int* positions, int* slots, DecodeWork* items, const int* item_count, Run* runs,
              int pages_per_row) {
  pdl_wait();
  pdl_release();
  const Header step = load_record(header);
  if (!step.spans) return;
  int total = step.known;
  for (int i = threadIdx.x; i - (int)threadIdx.x < step.spans; i += THREADS) {
    const Span span = load_record(spans + min(i, step.spans - 1));
    RowState& row = rows[span.row];
    const int position = load_fresh(&row.position), accepted = load_fresh(&row.accepted);
    const int length = i < step.spans ? min(span.draft_slots, 1 + load_fresh(&row.drafted)) : 0;
    const int first = block_prefix_sum<THREADS>(length, total);
    if (!length) continue;
    row.first = first, row.length = length;
    if (runs) runs[i] = {first, length, span.row, 1, accepted};
    for (int j = 0; j < span.draft_slots; j++) {
      const int offset = j < length ? j : 0;
      locations[span.planned + j] = {first + offset, position + offset, position, j < length};
      if (j >= length) continue;
      ids[first + j] = load_fresh(j ? row.drafts + j - 1 : last_tokens + span.row);
      token_rows[first + j] = span.row, positions[first + j] = position + j;
      slots[first + j] = slot_of(page_table + (size_t)span.row * pages_per_row, position + j);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *count = total;
  for (int i = threadIdx.x; i < load_fresh(item_count) * TOKENS; i += THREADS) {
    DecodeToken& listed = items[i / TOKENS].tokens[i % TOKENS];
    const int planned = load_fresh(&listed.token);
    if (planned < step.known) continue;
    const TokenLocation location = load_record(locations + planned);
    listed.token = location.drafted ? location.token : -1, listed.position = location.position;
    if (i % TOKENS == 0) items[i / TOKENS].cached_before = location.span_position;
  }
}
