// Rewrites a step's DECODE spans as they will run: at their true positions, with their drafts, and
// without the room that no draft took. They are the step's last tokens. A single block.
#include "drafts.cuh"
#include "runs.cuh"
#include "work.cuh"

constexpr int THREADS = 1024;

KERNEL(THREADS, 1)
lay_out(const Header* header, const Span* spans, RowState* rows, Place* places,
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
    const int length = i < step.spans ? min(span.room, 1 + load_fresh(&row.drafted)) : 0;
    const int first = sum_before<THREADS>(length, total);
    if (!length) continue;
    row.first = first, row.length = length;
    if (runs) runs[i] = {first, length, span.row, 1, accepted};
    for (int j = 0; j < span.room; j++) {
      const int offset = j < length ? j : 0;
      places[span.planned + j] = {first + offset, position + offset, position, j < length};
      if (j >= length) continue;
      ids[first + j] = load_fresh(j ? row.drafts + j - 1 : last_tokens + span.row);
      token_rows[first + j] = span.row, positions[first + j] = position + j;
      slots[first + j] = slot_of(page_table + (size_t)span.row * pages_per_row, position + j);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *count = total;
  for (int index = threadIdx.x; index < load_fresh(item_count); index += THREADS) {
    DecodeWork item = load_record(items + index);
    if (item.token < step.known) continue;
    const Place place = load_record(places + item.token);
    item.move_back(place.position);
    item.token = place.token, item.settled = place.span_position;
    if (!place.drafted) item.first_split = item.end_split;
    items[index] = item;
  }
}
