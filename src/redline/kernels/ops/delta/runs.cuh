// The delta-net kernels' work lists; work.py builds them. `table` names a state's table of pages.
#pragma once

// One request's generated tokens in this step. Those after the first `committed` are drafts.
struct __align__(16) Run {
  int token, tokens, table, committed;
  int replayed;  // accepted drafts of the request's last step, which are not in its state yet
};

// Up to 64 prompt tokens, which start at a position that is a multiple of 64.
struct __align__(16) Chunk {
  int token, tokens, table, position;
  int earlier;   // how many tokens of the same prompt precede the chunk in this step
  int snapshot;  // the table that gets a copy of the state after the chunk, or -1
};

struct Prompt {
  int first_chunk, chunks;
};
