// Updates a tile of `LogitsIndices` to where insert_drafts.cu put the tokens. It runs as one block.
#include "drafts.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 1)
remap_logits_indices(const Header* header, const TokenLocation* locations, const int* count,
                     int* tokens, int* positions, int* targets) {
  pdl_wait();
  pdl_release();
  const int known = load_fresh(&header->known), reads = load_fresh(count);
  for (int i = threadIdx.x; i < reads; i += THREADS) {
    const int planned = load_fresh(tokens + i);
    if (planned < known) continue;
    const TokenLocation location = load_record(locations + planned);
    tokens[i] = location.token, positions[i] = location.position;
    // An unused slot scores token 0, which has no side effects.
    if (!location.drafted) targets[i] = 0;
  }
}
