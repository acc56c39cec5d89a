// Ends a pass of the MTP head. One block per span stores the new draft, and the head's hidden state
// for the next pass.
#include "drafts.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
store_drafts(const Header* header, const Span* spans, RowState* rows, const int* tokens,
             const uint4* hidden, uint4* last_hidden, int chunks) {
  pdl_wait();
  pdl_release();
  const Header step = load_record(header);
  if (blockIdx.x >= step.spans) return;
  const int row = load_fresh(&spans[blockIdx.x].row);
  store_hidden<THREADS>(last_hidden, row, hidden, blockIdx.x, chunks);
  if (threadIdx.x > 0) return;
  rows[row].drafts[step.depth - 1] = max(load_fresh(tokens + blockIdx.x), 0);
  rows[row].drafted = step.depth;
}
