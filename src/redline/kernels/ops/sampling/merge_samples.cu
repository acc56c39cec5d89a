// Copies the results of ranks that each sampled `each` consecutive reads to where sample.cu would
// have written them all, with one block per read. A rank's words are its five arrays in a row.
//
//   MAX_TOP_LOGPROBS, MAX_PROBES
#include "common.cuh"

constexpr int THREADS = 64;

KERNEL(THREADS, 1)
merge_samples(const int* gathered, const int* count, const int* read_rows, const int* targets,
              int* last_tokens, int* tokens, int* logprobs, int* top_ids, int* top_logprobs,
              int* probe_logprobs, int each, int pitch) {
  pdl_wait();
  pdl_release();
  const int read = blockIdx.x;
  if (read >= load_fresh(count)) return;
  const int* from = gathered + read / each * pitch;
  if (threadIdx.x == 0 && load_fresh(targets + read) < 0)  // NOT_FINITE becomes 0
    last_tokens[load_fresh(read_rows + read)] = max(load_fresh(from + read % each), 0);
  auto copy = [&](int* to, int width) {
    for (int i = threadIdx.x; i < width; i += THREADS)
      to[read * width + i] = load_fresh(from + read % each * width + i);
    from += each * width;
  };
  copy(tokens, 1), copy(logprobs, 1);
  copy(top_ids, MAX_TOP_LOGPROBS), copy(top_logprobs, MAX_TOP_LOGPROBS);
  copy(probe_logprobs, MAX_PROBES);
}
