// The delta-net kernels' work lists; work.py builds them. `table` names a state's table of pages.
#pragma once

// A row's generated tokens. Those after the first `settled` are drafts.
struct __align__(16) Run {
  int token, tokens, table, committed;
  int replayed;  // accepted drafts of the row's last step, which its state has yet to take in
};

// Up to 64 prompt tokens, from a multiple of 64.
struct __align__(16) Chunk {
  int token, tokens, table, position;
  int earlier;   // tokens of the same prompt that this step holds before them
  int snapshot;  // the table that gets a copy of the state after them, or -1
};

struct Prompt {
  int first_chunk, chunks;
};
