// An entry of the decode kernels' work list: a range of one row's keys, and up to TOKENS tokens
// that attend to them. The tokens belong to that row, or to rows that share those pages with it.
// work.py builds the list.
//
// With speculation, the host plans as if all drafts were accepted. The device then corrects
// `token`, `position` and `cached_before`.
#pragma once

constexpr int NO_END = 0x7fffffff;

struct __align__(16) DecodeToken {
  int token;  // its index in the batch, or -1 for an empty place
  int position;
  int first_partial;  // its first slot in the workspace, or -1 if this entry has all its splits
  // This field makes a list of its own, over all the entries' places, which -1 ends. It has one
  // place of each token whose splits are divided among entries.
  int to_merge;
};

struct DecodeWork {
  // Each token takes those of its splits that end after `begin` and no later than `end`. So entries
  // that tile the keys cover each split once, whatever the token's true position.
  int row, begin, end;
  int cached_before;  // how many of the row's positions earlier steps have cached
  DecodeToken tokens[TOKENS];
};
