// Points a tile of reads at the tokens as lay_out.cu placed them. A single block.
#include "drafts.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
aim_reads(const Header* header, const Place* places, const int* count, int* tokens, int* positions,
          int* targets) {
  pdl_wait();
  pdl_release();
  const int known = load_fresh(&header->known), reads = load_fresh(count);
  for (int i = threadIdx.x; i < reads; i += THREADS) {
    const int planned = load_fresh(tokens + i);
    if (planned < known) continue;
    const Place place = load_record(places + planned);
    tokens[i] = place.token, positions[i] = place.position;
    if (!place.drafted) targets[i] = 0;  // scoring a token has no effects
  }
}
