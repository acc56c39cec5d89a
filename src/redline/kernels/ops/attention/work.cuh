// An entry of decode.cu's work list: a range of KV splits, for a few consecutive tokens of one
// request. work.py builds the list.
//
// With speculation, the host plans as if all drafts were accepted. The device then corrects
// `token`, `position`, `tokens` and `cached_before`.
#pragma once

struct DecodeWork {
  int token, row, position, tokens;       // `token` and `position` belong to the first token
  int piece, pieces;                      // which of this many even ranges of their splits
  int first_partial, partials_per_token;  // the tokens' slots in the workspace
  int cached_before;  // how many of the request's positions earlier steps have cached
  // This column is a list of its own, which -1 ends. It has the index of one entry for each group
  // of tokens whose splits are divided among entries.
  int to_merge;
};
