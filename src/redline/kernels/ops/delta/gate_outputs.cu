// Norms and gates scan.cu's outputs in place, on Hopper. A warp takes two heads of four tokens.
#include "records.cuh"

constexpr int WARPS = 8, STRIP = 4, STRIPS = CHUNK_TOKENS / STRIP, PAIRS = VALUE_HEADS / 2;

KERNEL(WARPS * 32, 4)
gate_outputs(const uint2* inputs, int input_pitch, const Chunk* chunks, const int* count,
             const float* gain, uint4* out, float eps, WideGates wide) {
  const int items = load_fresh(count) * STRIPS * PAIRS, lane = threadIdx.x % 32;
  float gains[8];
  load_floats<8>(gains, gain + lane % 16 * 8);
  pdl_wait();
  pdl_release();
  // The last chunks come first, because they are still in L2.
  for (int item = items - 1 - (blockIdx.x * WARPS + warp_index()); item >= 0;
       item -= gridDim.x * WARPS) {
    const Chunk& chunk = chunks[item / (STRIPS * PAIRS)];
    const int head = item % PAIRS * 2, first = item / PAIRS % STRIPS * STRIP;
    const int left = chunk.tokens - first, token = chunk.token + first;
    if (left <= 0) continue;
    uint4 *own = out + ((size_t)token * VALUE_HEADS + head) * 16 + lane, held[STRIP], gates[STRIP];
#pragma unroll
    for (int i = 0; i < STRIP; i++) {
      const size_t offset = min(i, left - 1), at = token + offset;
      const uint2* z =
          CHANNEL_DECAY ? wide.z(at, head) : inputs + at * input_pitch + Z_PIECE + head * 32;
      held[i] = load_fresh(own + offset * VALUE_HEADS * 16),
      gates[i] = load_fresh((const uint4*)z + lane);
    }
#pragma unroll
    for (int i = 0; i < STRIP; i++) {
      float v[8], gate[8];
      unpack_bf16x8(v, held[i]), unpack_bf16x8(gate, gates[i]);
      norm_and_gate<16>(v, gate, gains, eps);
      if (i < left) own[i * VALUE_HEADS * 16] = pack_bf16x8(v);
    }
  }
}
