// The groups of a routing that keeps prompt tokens and generated tokens apart, for fp8_gemm.cu.
//
// That kernel stages tokens in lines of 128 bytes. A prompt token takes one line and a generated
// token two, so a group of prompt tokens may be twice as large as one of generated tokens.
#pragma once
#include "common.cuh"

// A group's first word is its expert, plus PROMPT_GROUP if it is one of prompt tokens, or plus
// JOINED_TOKEN for each prompt token that has joined it.
constexpr int PROMPT_GROUP = 1 << 16, JOINED_TOKEN = 1 << 17;

// An expert's last group of prompt tokens joins its generated tokens if there is room, which saves
// a pass over its weights. They are the last of the expert's list of slots, and their rows lie just
// before the group's own.
constexpr int FEW_PROMPTS = 64;

// The most generated tokens that leave enough registers for so many prompt tokens.
DEVICE constexpr int most_joined(int prompts, int group) {
  return prompts <= FEW_PROMPTS && group > 32 ? 32 : 16;
}

// The width at which so many generated tokens are multiplied beside prompt tokens.
DEVICE int joined_width(int generated) { return generated <= 8 ? 8 : generated <= 16 ? 16 : 32; }

// The lines of a stage. SM120's largest group, of 96 prompt tokens, leaves no room for spare ones.
DEVICE constexpr int lines_for(int group) { return group == 96 ? group : group + 32; }

DEVICE bool can_join(int prompts, int generated, int group) {
  return generated > 0 && generated <= most_joined(prompts, group) &&
         prompts + 2 * joined_width(generated) <= lines_for(group);
}
