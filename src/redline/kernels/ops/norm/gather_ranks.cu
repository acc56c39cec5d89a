// An all-gather through the mailbox, with one warp for each line of this rank's data.
//
//   THREADS
#include "mailbox.cuh"

KERNEL(THREADS, 1)
gather_ranks(const uint4* x, uint4* y, Mailbox mailbox, int first_line, int vectors) {
  const int index = blockIdx.x * THREADS + threadIdx.x, line = first_line + index / 32;
  pdl_wait();
  pdl_release();
  if (index / 32 * 32 >= vectors) return;
  const u32 round = mailbox.next_round(line);
  const uint4 own = index < vectors ? load_fresh(x + index) : make_uint4(0, 0, 0, 0);
  mailbox.send(own, line, round);
  mailbox.receive(own, line, round, [&](int source, uint4 value) {
    if (index < vectors) y[(size_t)source * vectors + index] = value;
  });
  mailbox.end_round(line, round);
}
