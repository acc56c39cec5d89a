// The groups of a routing that keeps prompt tokens and generated tokens apart, for fp8_gemm.cu.
//
// That kernel stages tokens in lines of 128 bytes. A prompt token takes one line and a generated
// token two, so a group of prompt tokens may be twice as large as one of generated tokens.
#pragma once
#include "common.cuh"

// A group's first word is its expert, plus PROMPT_GROUP if it is one of prompt tokens, or plus
// JOINED_TOKEN for each prompt token that has joined it.
constexpr int PROMPT_GROUP = 1 << 16, JOINED_TOKEN = 1 << 17;

// The prompt tokens that are left after an expert's full groups join its generated tokens if there
// is room, which saves a pass over its weights. They are the last of the expert's list of slots,
// and their rows lie just before the group's own. These are the most tokens of each kind.
constexpr int JOINED_PROMPTS = 96, JOINED_GENERATED = 32;

// The width at which so many generated tokens are multiplied, up to JOINED_GENERATED.
DEVICE int joined_width(int generated) { return generated <= 8 ? 8 : generated <= 16 ? 16 : 32; }

DEVICE bool can_join(int prompts, int generated, int lines) {
  return generated > 0 && generated <= JOINED_GENERATED &&
         prompts <= min(JOINED_PROMPTS, lines - 2 * joined_width(generated));
}
