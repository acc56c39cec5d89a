// Passes 32-bit words between the blocks of one launch, through global memory. Each word is stored
// together with the launch's number, in one atomic store. So it needs no fence and no flag, and the
// buffer is never cleared.
#pragma once
#include "common.cuh"

struct BlockExchange {
  u64* buffer;
  u32 launch;

  template <int COUNT>
  DEVICE void publish(int first, const u32* words) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) store_whole(buffer + first + i, (u64)launch << 32 | words[i]);
  }

  // Polls until COUNT words have been published, and copies them to `to`. THREADS threads call this
  // together, and this one is number `thread`.
  template <int COUNT, int THREADS>
  DEVICE void receive(u32* to, int first, int thread) const {
    constexpr int EACH = COUNT > THREADS ? (COUNT + THREADS - 1) / THREADS : 1;
    u64 tagged[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) tagged[i] = (u64)(launch - (i * THREADS + thread < COUNT)) << 32;
    for (int tries = 0;; tries++) {
      bool all = true;
#pragma unroll
      for (int i = 0; i < EACH; i++)
        if (tagged[i] >> 32 != launch)
          tagged[i] = load_whole(buffer + first + i * THREADS + thread);
#pragma unroll
      for (int i = 0; i < EACH; i++) all &= tagged[i] >> 32 == launch;
      if (all) break;
      trap_if_stuck(tries);
    }
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (i * THREADS + thread < COUNT) to[i * THREADS + thread] = (u32)tagged[i];
  }
};
