// Asking for weights before they are needed, so that memory does not idle between two products.
#pragma once
#include "common.cuh"

// A burst of requests holds up the short kernels that run meanwhile, whose loads queue behind it.
struct Pacer {
  int pace;  // cycles for each KiB that this block asks for
  u32 due = cycles();

  DEVICE void spend(int bytes) {
    while ((int)(cycles() - due) < 0) continue;
    due += bytes * pace >> 10;
  }
};

// Some of the next product's weights: `bytes` of each of its strips, after the first `skip`.
struct Prefetch {
  const u8* weights;
  int strips, pitch, bytes;
  u32 skip;

  // To L2, by `senders` warps, of which this is number `sender`.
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
