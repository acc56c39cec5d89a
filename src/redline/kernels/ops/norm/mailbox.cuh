// Sums one token's row over the ranks, through memory that all of them have mapped.
//
//   RANKS    how many ranks take part
//   INBOXES  RANKS if each rank has an inbox in its own GPU's memory, or 1 for one in host memory
//
// Each 32-bit word is stored together with the round's number, in one atomic 64-bit store at system
// scope. A reader that sees the number has the word too, so there is no fence, flag or atomic
// read-modify-write, which PCIe may not carry. Odd and even rounds have separate slots. A rank
// starts round n + 2 only after it has had every peer's round n + 1, and a peer sends that only
// after it has read round n. So no word is overwritten before all have read it.
#pragma once
#include "common.cuh"

struct Mailbox {
  static constexpr int CHUNKS = HIDDEN / 8;  // a thread's eight columns are two pairs of words
  static constexpr int POLLS_PER_REPORT = 1024;

  const uint2* addresses;  // of each inbox, and then of `Mailbox.status`
  u32* rounds;             // for each token, the number of its last round
  int rank;

  DEVICE u64* address(int index) const {
    const uint2 halves = addresses[index];
    return (u64*)((u64)halves.y << 32 | halves.x);
  }

  // An inbox is [token][parity][source rank][pair][chunk][2], so a warp's accesses are contiguous.
  DEVICE static size_t offset(size_t token, u32 round, int source, int column) {
    return ((token * 2 + round % 2) * RANKS + source) * CHUNKS * 4 + column / 8 * 2;
  }

  // All threads of the token's block call this together.
  DEVICE u32 begin_round(size_t token) const {
    const u32 round = load_fresh(rounds + token) + 1;
    __syncthreads();
    if (threadIdx.x == 0) rounds[token] = round;
    return round;
  }

  DEVICE void send(uint4 part, size_t token, u32 round, int column) const {
    const u64 tag = (u64)round << 32;
#pragma unroll
    for (int inbox = 0; inbox < INBOXES; inbox++) {
      if (INBOXES > 1 && inbox == rank) continue;
      u64* to = address(inbox) + offset(token, round, rank, column);
      store_system_pair(to, tag | part.x, tag | part.y);
      store_system_pair(to + CHUNKS * 2, tag | part.z, tag | part.w);
    }
  }

  // Adds the parts as `BlockOutput::sum` adds gathered ones. A long wait is reported to the host,
  // which can end it. The sum is then meaningless.
  DEVICE void sum(float* out, uint4 own, size_t token, u32 round, int column) const {
    const u64* from = address(INBOXES > 1 ? rank : 0) + offset(token, round, 0, column);
    u64 words[RANKS][4];
    u32 missing = (1u << RANKS) - 1 - (1u << rank), polls = 0;
    while (true) {
#pragma unroll
      for (int source = 0; source < RANKS; source++)
        if (missing >> source & 1) {
          load_system_pair(words[source], from + source * CHUNKS * 4);
          load_system_pair(words[source] + 2, from + source * CHUNKS * 4 + CHUNKS * 2);
        }
#pragma unroll
      for (int source = 0; source < RANKS; source++) {
        bool has_arrived = missing >> source & 1;
#pragma unroll
        for (int i = 0; i < 4; i++) has_arrived = has_arrived && words[source][i] >> 32 == round;
        missing -= (u32)has_arrived << source;
      }
      if (!missing) break;
      if (++polls % POLLS_PER_REPORT == 0) {
        store_system(address(INBOXES), missing);
        if (load_system(address(INBOXES) + 1)) break;
      }
      between_polls();
    }
    if (polls >= POLLS_PER_REPORT && !missing) store_system(address(INBOXES), 0);

#pragma unroll
    for (int i = 0; i < 8; i++) out[i] = 0.f;
#pragma unroll
    for (int source = 0; source < RANKS; source++) {
      const u64* w = words[source];
      float part[8];
      unpack_bf16x8(part, source == rank ? own : make_uint4(w[0], w[1], w[2], w[3]));
#pragma unroll
      for (int i = 0; i < 8; i++) out[i] += part[i];
    }
    unpack_bf16x8(out, pack_bf16x8(out));
  }
};
