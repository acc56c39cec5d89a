// Prefetches the next GEMM's weights into L2, so that memory does not idle between two GEMMs.
#pragma once
#include "common.cuh"

// Spreads memory requests over time. A burst would delay the short kernels that run meanwhile,
// because their loads queue behind it.
struct Pacer {
  int pace;  // clock cycles for each KiB that this block requests
  u32 due = cycles();

  DEVICE void spend(int bytes) {
    while ((int)(cycles() - due) < 0) continue;
    due += bytes * pace >> 10;
  }
};

// The part of the next GEMM's weights to prefetch: `bytes` from each of `strips` strips, which are
// `pitch` bytes apart and start `skip` bytes in. A strip is the weights of 16 rows.
struct Prefetch {
  const u8* weights;
  int strips, pitch, bytes;
  u32 skip;

  // Issues the prefetches. The work is shared among `issuers` warps, and this one is number
  // `issuer`.
  DEVICE void issue(int pace, int issuers = gridDim.x, int issuer = blockIdx.x) const {
    constexpr int CHUNK = 16384;
    Pacer pacer = {pace};
    if (!elect_one()) return;
#pragma unroll 1
    for (int i = issuer; i < strips * divide_up(bytes, CHUNK); i += issuers) {
      const int done = i / strips * CHUNK, size = min(CHUNK, bytes - done);
      if (pace) pacer.spend(size);
      prefetch_l2(weights + skip + (size_t)(i % strips) * pitch + done, size);
    }
  }
};
