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

  // Polls until COUNT words have been published. `index_of` gives each one's index, or -1 for none.
  template <int COUNT, typename IndexOf>
  DEVICE void poll(u32* words, IndexOf index_of) const {
    u64 tagged[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) tagged[i] = (u64)(launch - (index_of(i) >= 0)) << 32;
    for (int tries = 0;; tries++) {
      bool all = true;
#pragma unroll
      for (int i = 0; i < COUNT; i++)
        if (tagged[i] >> 32 != launch) tagged[i] = load_whole(buffer + index_of(i));
#pragma unroll
      for (int i = 0; i < COUNT; i++) all &= tagged[i] >> 32 == launch;
      if (all) break;
      trap_if_stuck(tries);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) words[i] = tagged[i];
  }

  // Polls for COUNT adjacent words, and copies them to `to`. THREADS threads call this together,
  // and this one is number `thread`.
  template <int COUNT, int THREADS>
  DEVICE void receive(u32* to, int first, int thread) const {
    constexpr int EACH = COUNT > THREADS ? (COUNT + THREADS - 1) / THREADS : 1;
    u32 words[EACH];
    auto is_real = [&](int i) { return i * THREADS + thread < COUNT; };
    poll<EACH>(words, [&](int i) { return is_real(i) ? first + i * THREADS + thread : -1; });
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (is_real(i)) to[i * THREADS + thread] = words[i];
  }
};
