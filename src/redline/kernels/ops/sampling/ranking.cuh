// The order of tokens, and the noise that samples one. spec/sampling.py states the rules.
//
//   MAX_PROBES, MAX_STOP_IDS, MAX_LOGIT_BIASES
//   SEGMENT  the logits that one block of segment_stats.cu takes
//   SHARE    if defined, each rank has this many logits, and its segments start at its first
#pragma once
#include "common.cuh"

constexpr int NO_TOKEN = 0x7fffffff;

struct Row {  // a request's parameters, as ROW in sampling_rows.py
  u32 seed_low, seed_high;
  int prompt_length, min_new_tokens;
  float temperature;
  int top_k;
  float top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
  int top_logprobs, probe_count, stop_count, bias_count, masked;
  int probe_ids[MAX_PROBES], stop_ids[MAX_STOP_IDS], bias_ids[MAX_LOGIT_BIASES];
  float bias_values[MAX_LOGIT_BIASES];

  DEVICE bool greedy() const { return temperature == 0.f || top_k == 1; }
};

// Tokens rank by falling value, then by rising id.
struct Ranked {
  float value;
  int id;

  static DEVICE Ranked last() { return {minus_infinity(), NO_TOKEN}; }
  DEVICE bool before(Ranked other) const {
    return value > other.value || (value == other.value && id < other.id);
  }
  DEVICE void keep_first(Ranked other) {
    if (other.before(*this)) *this = other;
  }
};

DEVICE Ranked lanes_first(Ranked r) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2)
    r.keep_first({__shfl_xor_sync(ALL_LANES, r.value, bit), __shfl_xor_sync(ALL_LANES, r.id, bit)});
  return r;
}

template <int THREADS>
DEVICE Ranked block_first(Ranked r) {
  __shared__ Ranked firsts[THREADS / 32];
  r = lanes_first(r);
  if (threadIdx.x % 32 == 0) firsts[threadIdx.x / 32] = r;
  __syncthreads();
  r = lanes_first(firsts[threadIdx.x % (THREADS / 32)]);
  __syncthreads();
  return r;
}

DEVICE u64 mix(u64 z) {  // must match noise.py
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;

// A request's noise at one position. The token with the largest logit / temperature + Gumbel noise
// is also the one with the largest weight / exponential noise, which is what `race` compares.
struct Noise {
  u64 stream;
  float inverse_temperature;

  DEVICE Noise(const Row& row, int position)
      : stream(mix(mix(((u64)row.seed_high << 32 | row.seed_low) + GOLDEN) + position * GOLDEN)),
        inverse_temperature(fminf(1.f / row.temperature, 1e30f)) {}

  DEVICE float weight(Ranked r, Ranked best) const {
    return fast_exp2((r.value - best.value) * inverse_temperature * LOG2_E);
  }

  DEVICE void race(Ranked& winner, int id, float weight) const {
    const u32 bits = mix(stream + (id + 1) * GOLDEN) >> 32;
    const float uniform = fminf(((float)bits + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f);
    // The exponential noise is always above its uniform number, so most tokens lose without a
    // logarithm.
    if (weight > 0.99f * winner.value * uniform)
      winner.keep_first({weight / -log1pf(-uniform), id});
  }
};

// What segment_stats.cu finds in one segment of a row of logits.
struct __align__(16) Summary {
  Ranked best;
  float total;  // the sum of exp(logit - best)
  // The token that would be sampled from this segment alone, without top-k, top-p or min-p.
  int winner;
#if SHARE
  float winner_logit;
#endif
};

#if SHARE
constexpr int SHARE_SEGMENTS = (SHARE + SEGMENT - 1) / SEGMENT;
#endif
