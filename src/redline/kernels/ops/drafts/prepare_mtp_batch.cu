// Writes the batch for the MTP head's next pass, which has one token per span. It runs as one
// block.
#include "drafts.cuh"
#include "work.cuh"

constexpr int THREADS = MAX_DRAFTING_ROWS;

KERNEL(THREADS, 1)
prepare_mtp_batch(Header* header, const Span* spans, const RowState* rows, const int* page_table,
                  const int* last_tokens, const DecodeWork* planned_items, DecodeWork* items,
                  int* ids, int* token_rows, int* positions, int* slots, int* read_positions,
                  int pages_per_row) {
  __shared__ int position_of[THREADS];
  pdl_wait();
  pdl_release();
  const Header step = load_record(header);
  const int i = threadIdx.x;
  if (i < step.spans) {
    // A span with fewer draft slots than the others stops advancing, to stay within its pages.
    const Span span = load_record(spans + i);
    const RowState& row = rows[span.row];
    const int newest = load_fresh(&row.position);
    const int position = newest - 1 + min(step.depth, span.draft_slots);
    ids[i] = load_fresh(step.depth ? row.drafts + step.depth - 1 : last_tokens + span.row);
    token_rows[i] = span.row, positions[i] = position_of[i] = position;
    slots[i] = slot_of(page_table + (size_t)span.row * pages_per_row, position);
    read_positions[i] = newest + min(step.depth, span.draft_slots - 1);
  }
  __syncthreads();
  if (i == 0) header->depth = step.depth + 1;
  for (int index = i; index < step.head_items; index += THREADS) {
    DecodeWork item = load_record(planned_items + index);
    item.cached_before = item.tokens[0].position = position_of[item.tokens[0].token];
    items[index] = item;
  }
}
