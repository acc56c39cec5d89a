// Exchanges lines of 512 bytes between the ranks, through memory that all of them have mapped. A
// warp sends and receives one line, with 16 bytes in each lane.
//
//   RANKS    how many ranks take part
//   INBOXES  RANKS if each rank has an inbox in its own GPU's memory, or 1 for one in host memory
//
// Every 64-bit word is one atomic store at system scope, and shows by itself whether it is new. So
// there is no fence, flag or atomic read-modify-write, which PCIe may not carry. A line's odd and
// even rounds have separate slots. A rank starts round n + 2 only after it has had every peer's
// round n + 1, and a peer sends that only after it has read round n. So a reader finds a word of
// either this round or the one two before, and one bit tells them apart. That bit replaces the
// word's top bit. The warp's 64 displaced bits follow in a trailer, beside the round's number.
#pragma once
#include "common.cuh"

struct Mailbox {
  static constexpr int LINE_WORDS = 80, TRAILER = 64;  // a line starts at a multiple of 128 bytes
  static constexpr int POLLS_PER_REPORT = 1024;
  // A store takes about this long to reach host memory. An earlier poll would only occupy the link.
  static constexpr u32 FIRST_POLL_CYCLES = INBOXES == 1 ? 2400 : 0;
  static constexpr u32 TOP = 1u << 31;

  u64 *status, *inboxes[INBOXES];  // see mailbox.py
  u32* rounds;                     // for each line, the number of its last round
  int rank;

  // An inbox is [line][parity][source rank][word].
  DEVICE static size_t offset(size_t line, u32 round, int source) {
    return ((line * 2 + round % 2) * RANKS + source) * LINE_WORDS;
  }

  // It is set in rounds 1 and 2, since an inbox starts as zeros.
  DEVICE static u32 mark(u32 round) { return (round + 1) / 2 << 31; }
  DEVICE static u64 word(u32 low, u32 high) { return (u64)high << 32 | low; }

  // Whole warps call these in turn: `next_round`, `send`, `receive` or `sum`, and `end_round`.
  DEVICE u32 next_round(size_t line) const { return load_fresh(rounds + line) + 1; }
  DEVICE void end_round(size_t line, u32 round) const {
    if (threadIdx.x % 32 == 0) rounds[line] = round;
  }

  DEVICE void send(uint4 own, size_t line, u32 round) const {
    const int lane = threadIdx.x % 32;
    const u32 first_tops = __ballot_sync(ALL_LANES, own.y & TOP);
    const u32 second_tops = __ballot_sync(ALL_LANES, own.w & TOP);
#pragma unroll
    for (int inbox = 0; inbox < INBOXES; inbox++) {
      if (INBOXES > 1 && inbox == rank) continue;
      u64* to = inboxes[inbox] + offset(line, round, rank);
      store_system_pair(to + 2 * lane, word(own.x, own.y & ~TOP | mark(round)),
                        word(own.z, own.w & ~TOP | mark(round)));
      if (lane == 0)
        store_system_pair(to + TRAILER, word(first_tops, round), word(second_tops, round));
    }
  }

  // Calls `take(source, value)` for every rank in order, this one included. A long wait is reported
  // to the host, which can end it. The values are then meaningless.
  template <typename Take>
  DEVICE void receive(uint4 own, size_t line, u32 round, Take take) const {
    const int lane = threadIdx.x % 32;
    const u64* from = inboxes[0];
#pragma unroll
    for (int inbox = 1; inbox < INBOXES; inbox++) from = inbox == rank ? inboxes[inbox] : from;
    from += offset(line, round, 0);
    u64 words[RANKS][2], trailer[2] = {};  // lane r holds rank r's trailer
    u32 missing = (1u << RANKS) - 1 - (1u << rank), reported = 0, polls = 0;
    for (const u32 began = cycles(); cycles() - began < FIRST_POLL_CYCLES;) continue;
    while (true) {
      const bool has_source = missing >> lane & 1;
      if (has_source) load_system_pair(trailer, from + lane * LINE_WORDS + TRAILER);
#pragma unroll
      for (int source = 0; source < RANKS; source++)
        if (missing >> source & 1)
          load_system_pair(words[source], from + source * LINE_WORDS + 2 * lane);
      u32 stale = (u32)(has_source && (trailer[0] >> 32 != round || trailer[1] >> 32 != round))
                  << lane;
#pragma unroll
      for (int source = 0; source < RANKS; source++) {
        const u32 first = words[source][0] >> 32, second = words[source][1] >> 32;
        if (missing >> source & 1)
          stale |= (first ^ mark(round) | second ^ mark(round)) >> 31 << source;
      }
      missing = __reduce_or_sync(ALL_LANES, stale);
      if (!missing) break;
      if (++polls % POLLS_PER_REPORT == 0) {
        if ((missing | reported) >> lane & 1) store_system(status + 1 + lane, missing >> lane & 1);
        reported = missing;
        if (__ballot_sync(ALL_LANES, lane == 0 && load_system(status))) break;
      }
      between_polls();
    }
    if (!missing && reported >> lane & 1) store_system(status + 1 + lane, 0);

#pragma unroll
    for (int source = 0; source < RANKS; source++) {
      u32 highs[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const u32 top = __shfl_sync(ALL_LANES, (u32)trailer[i], source) >> lane << 31;
        highs[i] = (u32)(words[source][i] >> 32) & ~TOP | top;
      }
      const uint4 value = make_uint4(words[source][0], highs[0], words[source][1], highs[1]);
      take(source, source == rank ? own : value);
    }
  }

  // Adds the ranks' eight bf16 values as `BlockOutput::sum` adds gathered ones.
  DEVICE uint4 sum(uint4 own, size_t line, u32 round) const {
    float total[8] = {};
    receive(own, line, round, [&](int, uint4 value) {
      float part[8];
      unpack_bf16x8(part, value);
#pragma unroll
      for (int i = 0; i < 8; i++) total[i] += part[i];
    });
    return pack_bf16x8(total);
  }
};
