// The groups of a routing that keeps prompt tokens and generated tokens apart, for fp8_gemm.cu.
#pragma once

// The most tokens in a group of each kind.
constexpr int PROMPT_GROUP_TOKENS = 128, GENERATED_GROUP_TOKENS = 64;
// This is added to the expert's number in a group of prompt tokens.
constexpr int PROMPT_GROUP = 1 << 16;
