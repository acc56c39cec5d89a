// Conversions, loads and reductions that most kernels share.
//
// Kernels are compiled without implicit fused multiply-adds, so their source fixes every rounding.
//
// Kernels overlap through programmatic dependent launch (PDL): one starts while the one before it
// is still running. Three rules make this safe.
//    1. Until pdl_wait(), a kernel writes nothing to global memory. It reads only weights, the
//       tensors that describe the step (`Batch`), and what rule 3 allows.
//    2. At least one block of every kernel calls pdl_wait(). So when a kernel has ended, all
//       kernels before it have ended too.
//    3. A GEMM calls pdl_release() only after its own pdl_wait(). So whatever was written before a
//       GEMM is complete when any later kernel starts. We call such data *settled*.
// The one exception is an `overlapped` GEMM, which writes without waiting; see work_queue.cuh.
#pragma once
#include "ptx.cuh"

constexpr int PAGE_TOKENS = 64;
constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.44269504f;
// SM120 and SM121 have no wgmma, but can move registers between warp groups as Hopper does.
#if __CUDA_ARCH__ / 100 == 12
constexpr bool IS_SM12 = true;
#else
constexpr bool IS_SM12 = false;
#endif

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }
DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(x * -LOG2_E)); }

// Tells the compiler that a value is the same in all lanes.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

DEVICE int load_fresh(const int* p) { return load_fresh((const u32*)p); }
DEVICE float load_fresh(const float* p) { return __uint_as_float(load_fresh((const u32*)p)); }

// Loads a struct of 32-bit fields through load_fresh.
template <typename T>
DEVICE T load_record(const T* from) {
  T record;
  if constexpr (alignof(T) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < sizeof(T) / 16; i++)
      ((uint4*)&record)[i] = load_fresh((const uint4*)from + i);
  } else {
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; i++) ((int*)&record)[i] = load_fresh((const int*)from + i);
  }
  return record;
}

// Loads COUNT adjacent floats. COUNT is a multiple of four.
template <int COUNT>
DEVICE void load_floats(float* to, const float* from) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 4) {
    const uint4 v = load_fresh((const uint4*)(from + i));
    to[i] = __uint_as_float(v.x), to[i + 1] = __uint_as_float(v.y);
    to[i + 2] = __uint_as_float(v.z), to[i + 3] = __uint_as_float(v.w);
  }
}

template <int COUNT>
DEVICE void store_floats(float* to, const float* from) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 4)
    *(float4*)(to + i) = make_float4(from[i], from[i + 1], from[i + 2], from[i + 3]);
}

DEVICE void unpack_bf16x8(float* to, uint4 v) {
  const u32 words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (int i = 0; i < 4; i++) to[2 * i] = low_bf16(words[i]), to[2 * i + 1] = high_bf16(words[i]);
}

DEVICE uint4 pack_bf16x8(const float* v) {
  return make_uint4(to_bf16x2(v[0], v[1]), to_bf16x2(v[2], v[3]), to_bf16x2(v[4], v[5]),
                    to_bf16x2(v[6], v[7]));
}

// Converts eight e4m3 numbers to four pairs of bf16, exactly. NaN, whose bits are all set, stays
// NaN.
DEVICE void widen_e4m3x8(u32* pairs, uint2 v) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 spread = __byte_perm(i < 2 ? v.x : v.y, 0, i % 2 ? 0x3424 : 0x1404);
    const u32 sizes = spread >> 4 & 0x07f007f0, nans = (sizes + 0x00100010) & 0x08000800;
    pairs[i] = mul_bf16x2((spread & 0x80008000) | (nans * 15 + sizes), 0x7b807b80);  // times 2^120
  }
}

// Maps a float to an unsigned integer with the same order. The result is never 0.
DEVICE u32 sort_key(float v) {
  const u32 bits = __float_as_uint(v + 0.f);  // -0 ties with +0
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

// Butterfly reductions over the lane-index bits from FIRST up to END. The defaults cover the warp,
// and <1, 4> covers each group of four lanes. Every lane of a group gets the same bits.
template <int FIRST = 1, int END = 32>
DEVICE float lanes_sum(float v) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) v += __shfl_xor_sync(ALL_LANES, v, bit);
  return v;
}

template <int FIRST = 1, int END = 32>
DEVICE float lanes_max(float v) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) v = fmaxf(v, __shfl_xor_sync(ALL_LANES, v, bit));
  return v;
}

// The inclusive prefix sum over a warp's lanes.
template <typename T>
DEVICE T lanes_prefix_sum(T v) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(ALL_LANES, v, distance);
    if (threadIdx.x % 32 >= distance) v += below;
  }
  return v;
}

// The exclusive prefix sum of `mine` over a block of COUNT threads, which starts at `total`. The
// whole block's sum is then added to `total`.
template <int COUNT>
DEVICE int block_prefix_sum(int mine, int& total) {
  __shared__ int by_warp[COUNT / 32];
  const int lane = threadIdx.x % 32;
  int sum = lanes_prefix_sum(mine);
  if (lane == 31) by_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  const int of_warp = lane < COUNT / 32 ? by_warp[lane] : 0;
  sum += total - mine + __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? of_warp : 0);
  total += __reduce_add_sync(ALL_LANES, of_warp);
  __syncthreads();
  return sum;
}

// The sum over a block of COUNT warps, in a fixed order.
template <int COUNT>
DEVICE float block_sum(float v) {
  __shared__ float sums[COUNT];
  const int lane = threadIdx.x % 32;
  v = lanes_sum(v);
  if (lane == 0) sums[threadIdx.x / 32] = v;
  __syncthreads();
  v = lanes_sum(lane < COUNT ? sums[lane] : 0.f);
  __syncthreads();
  return v;
}

// Finds the last of several blocks to finish. Each adds its `share` to `arrivals`, and the one that
// reaches `total` gets true, sees what the others wrote, and resets `arrivals` to 0. The block's
// first COUNT threads call this together, after a barrier.
template <int COUNT>
DEVICE bool arrive_last(int* arrivals, int share, int total) {
  __shared__ bool last;
  if (threadIdx.x == 0) {
    last = add_and_publish(arrivals, share) + share == total;
    if (last) *arrivals = 0;
  }
  sync_first<COUNT>();
  return last;
}
