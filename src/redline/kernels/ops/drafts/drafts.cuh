// What the kernels of speculative decoding share. gpu.py lists the order in which they run.
//
// Each of them calls pdl_wait() first, and only then lets the next kernel start.
#pragma once
#include "common.cuh"

// A DECODE span as the host planned it: `draft_slots` tokens of the batch, from index `planned` on.
// The first is the request's last sampled token, and the others are reserved for drafts.
struct Span {
  int row, draft_slots, planned;
};

struct Header {
  int spans;
  int known;  // how many tokens precede the DECODE spans; the host knows those exactly
  int depth;  // passes that the MTP head has begun in this step
  int head_items;
};

// What the device keeps for each request from step to step.
struct RowState {
  int position;       // the position of its last sampled token, which is not cached yet
  int accepted;       // how many of its last step's drafts were accepted
  int first, length;  // where its tokens are in this step's batch
  int drafted, drafts[MAX_DRAFTS];
};

// Where a planned token really is in the batch. A slot that got no draft points to its span's first
// token, with `drafted` at 0.
struct __align__(16) TokenLocation {
  int token, position, span_position, drafted;
};

DEVICE int slot_of(const int* pages, int position) {
  return load_fresh(pages + position / PAGE_TOKENS) * PAGE_TOKENS + position % PAGE_TOKENS;
}

// Keeps a token's hidden state as its request's input to the MTP head. Without such a head,
// `last_hidden` is null. A whole block of THREADS threads calls this.
template <int THREADS>
DEVICE void store_hidden(uint4* last_hidden, int row, const uint4* hidden, int token, int chunks) {
  for (int i = threadIdx.x; last_hidden && i < chunks; i += THREADS)
    last_hidden[(size_t)row * chunks + i] = load_fresh(hidden + (size_t)token * chunks + i);
}
