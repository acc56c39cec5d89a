// Verifies drafts, with one block per span. A draft is accepted if it equals the token that the
// model sampled for its position, and all earlier drafts were accepted.
#include "drafts.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
verify(const Header* header, const Span* spans, RowState* rows, const int* next_tokens,
       int* last_tokens, uint2* verdicts, const uint4* hidden, uint4* last_hidden, int chunks) {
  pdl_wait();
  pdl_release();
  if (blockIdx.x >= load_fresh(&header->spans)) return;
  const int index = load_fresh(&spans[blockIdx.x].row), lane = threadIdx.x % 32;
  RowState& row = rows[index];
  const int first = load_fresh(&row.first), drafted = load_fresh(&row.length) - 1;
  const bool right =
      lane < drafted && load_fresh(row.drafts + lane) == load_fresh(next_tokens + first + lane);
  const int accepted = __reduce_min_sync(ALL_LANES, right ? drafted : lane);
  store_hidden<THREADS>(last_hidden, index, hidden, first + accepted, chunks);
  if (threadIdx.x > 0) return;
  row.position = load_fresh(&row.position) + accepted + 1, row.accepted = accepted;
  last_tokens[index] = load_fresh(next_tokens + first + accepted);
  verdicts[blockIdx.x] = make_uint2(drafted, accepted);
}
