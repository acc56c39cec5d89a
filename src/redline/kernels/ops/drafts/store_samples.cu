// One block per read records the token that was sampled for it. If the read ends a prompt or a
// replay after preemption, the block also initializes the request's RowState.
#include "drafts.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
store_samples(const Header* header, RowState* rows, const int* count, const int* tokens,
              const int* read_rows, const int* positions, const int* targets, const int* sampled,
              int* next_tokens, const uint4* hidden, uint4* last_hidden, int chunks) {
  pdl_wait();
  pdl_release();
  const int read = blockIdx.x;
  if (read >= load_fresh(count) || load_fresh(targets + read) >= 0) return;
  const int token = load_fresh(tokens + read), row = load_fresh(read_rows + read);
  if (threadIdx.x == 0) next_tokens[token] = max(load_fresh(sampled + read), 0);
  if (token >= load_fresh(&header->known)) return;
  store_hidden<THREADS>(last_hidden, row, hidden, token, chunks);
  if (threadIdx.x == 0)
    rows[row].position = load_fresh(positions + read) + 1, rows[row].accepted = 0;
}
