// What the kernels of speculation share; gpu.py gives their order.
//
// Each of them waits for the kernel before it, and only then lets the next start.
#pragma once
#include "common.cuh"

// A DECODE span as the host planned it: `room` tokens from `planned` on.
struct Span {
  int row, draft_slots, planned;
};

struct Header {
  int spans;
  int known;  // the step's other tokens, which come first
  int depth;  // passes that the MTP head has begun in this step
  int head_items;
};

// What a row keeps from step to step.
struct RowState {
  int position;       // of its last sampled token, which is not cached yet
  int accepted;       // of its last step's drafts
  int first, length;  // its tokens in this step
  int drafted, drafts[MAX_DRAFTS];
};

// Where a planned token really is. One for which there was no draft stands in for its span's first.
struct __align__(16) TokenLocation {
  int token, position, span_position, drafted;
};

DEVICE int slot_of(const int* pages, int position) {
  return load_fresh(pages + position / PAGE_TOKENS) * PAGE_TOKENS + position % PAGE_TOKENS;
}

// Keeps one row of hidden states for the MTP head, if there is one. By a block of THREADS.
template <int THREADS>
DEVICE void store_hidden(uint4* last_hidden, int row, const uint4* hidden, int token, int chunks) {
  for (int i = threadIdx.x; last_hidden && i < chunks; i += THREADS)
    last_hidden[(size_t)row * chunks + i] = load_fresh(hidden + (size_t)token * chunks + i);
}
