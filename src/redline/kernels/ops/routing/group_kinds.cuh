// The groups of a routing that keeps prompt tokens and generated tokens apart, for fp8_gemm.cu.
#pragma once

// The most tokens in a group of each kind.
constexpr int PROMPT_GROUP_TOKENS = 128, GENERATED_GROUP_TOKENS = 64;
// If an expert has at most this many generated tokens, and at most as many prompt tokens are left
// after its full groups, those join the generated tokens' group. That saves a pass over its
// weights. They are the last of the expert's list of slots, and their rows lie just before the
// group's own.
constexpr int JOINED_TOKENS = 32;
// A group's first word is its expert, plus PROMPT_GROUP if it is one of prompt tokens, or plus
// JOINED_TOKEN for each prompt token that has joined it.
constexpr int PROMPT_GROUP = 1 << 16, JOINED_TOKEN = 1 << 17;
