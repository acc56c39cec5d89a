// Words that blocks of one launch pass to each other. Each travels with the launch's number, in one
// store, so it needs no fence and no flag, and the box is never cleared.
#pragma once
#include "common.cuh"

struct Mail {
  u64* box;
  u32 launch;

  template <int COUNT>
  DEVICE void post(int first, const u32* words) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) store_whole(box + first + i, (u64)launch << 32 | words[i]);
  }

  // By THREADS threads, of which this is number `thread`. Waits for the words that are not there.
  template <int COUNT, int THREADS>
  DEVICE void collect(u32* to, int first, int thread) const {
    constexpr int EACH = COUNT > THREADS ? (COUNT + THREADS - 1) / THREADS : 1;
    u64 letters[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++)
      letters[i] = (u64)(launch - (i * THREADS + thread < COUNT)) << 32;
    for (int tries = 0;; tries++) {
      bool all = true;
#pragma unroll
      for (int i = 0; i < EACH; i++)
        if (letters[i] >> 32 != launch) letters[i] = load_whole(box + first + i * THREADS + thread);
#pragma unroll
      for (int i = 0; i < EACH; i++) all &= letters[i] >> 32 == launch;
      if (all) break;
      await_other_blocks(tries);
    }
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (i * THREADS + thread < COUNT) to[i * THREADS + thread] = (u32)letters[i];
  }
};
