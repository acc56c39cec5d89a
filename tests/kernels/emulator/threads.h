// CUDA's threads, blocks and built-in functions on a CPU. Blocks run one at a time. A block's
// threads are coroutines that give way at every barrier and every exchange within a warp.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
#define DEVICE inline
#define KERNEL(threads, blocks) static void
#define __shared__ static
#define __align__(n) alignas(n)
#define DYNAMIC_SHARED(name) u8* name = dynamic_shared

struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct float4 {
  float x, y, z, w;
};
inline uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
struct Index {
  u32 x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern u8 dynamic_shared[];

// scheduler.cpp defines what is only declared here.
namespace emulator {

struct Meeting {
  int waiting, round;
};
extern Meeting warps[32], block, first_threads;
extern int alive;
extern u64 events;           // grows whenever a waiting thread might be able to go on
extern bool polled;          // a thread waits for what another block will write
extern u64 published_words;  // grows with what blocks write for each other

void give_way();
void require(bool condition, const char* message);
void meet(Meeting& meeting, const int& expected);

// Counts the threads that have passed a barrier which bulk copies complete, and not fenced since.
// A barrier is watched from the first time that it is looked up.
struct Readers {
  int operator[](u64* barrier) const;
};
constexpr Readers readers;
void start_reading(u64* barrier);
void end_reading();

using Body = void (*)(void** values);
const char* run_grid(Body kernel, void** values, int blocks, int count, int shared);

// Every lane of the warp offers a value, and sees all 32.
template <typename T>
__attribute__((noinline)) const T* exchange(const T& mine) {
  static T offers[32][2][32];
  Meeting& warp = warps[threadIdx.x / 32];
  T* all = offers[threadIdx.x / 32][warp.round % 2];
  all[threadIdx.x % 32] = mine;
  meet(warp, 32);
  return all;
}

template <typename... Args, size_t... I>
void call(void (*kernel)(Args...), void** values, std::index_sequence<I...>) {
  kernel(*(Args*)values[I]...);
}

// Returns what went wrong, or null.
template <auto FUNCTION, typename... Args>
const char* launch(void (*)(Args...), int blocks, int count, int shared, void** values, int given) {
  if (given != sizeof...(Args)) return "wrong number of arguments";
  const Body body = [](void** values) {
    call(FUNCTION, values, std::index_sequence_for<Args...>{});
  };
  return run_grid(body, values, blocks, count, shared);
}

}  // namespace emulator

using std::max;
using std::min;
inline void __syncthreads() { emulator::meet(emulator::block, emulator::alive); }
inline void __syncwarp() { emulator::exchange(0); }
inline int atomicAdd(int* p, int v) { return (*p += v) - v; }
inline int atomicMax(int* p, int v) { return std::exchange(*p, max(*p, v)); }
inline u32 atomicInc(u32* p, u32 last) { return std::exchange(*p, *p >= last ? 0 : *p + 1); }
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline int __clz(u32 v) { return v ? __builtin_clz(v) : 32; }
inline u32 __funnelshift_r(u32 low, u32 high, int n) { return ((u64)high << 32 | low) >> n; }

inline float __uint_as_float(u32 v) { return __builtin_bit_cast(float, v); }
inline u32 __float_as_uint(float v) { return __builtin_bit_cast(u32, v); }

inline u32 __byte_perm(u32 a, u32 b, u32 selector) {
  u32 r = 0;
  for (int i = 0; i < 4; i++)
    r |= (((u64)b << 32 | a) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return r;
}

template <typename T>
T __shfl_sync(u32, T v, int lane) {
  return emulator::exchange(v)[lane % 32];
}
template <typename T>
T __shfl_xor_sync(u32, T v, int bits) {
  return emulator::exchange(v)[threadIdx.x % 32 ^ bits];
}
template <typename T>
T __shfl_up_sync(u32, T v, int distance) {
  const int lane = threadIdx.x % 32;
  return emulator::exchange(v)[lane < distance ? lane : lane - distance];
}

inline u32 __reduce_max_sync(u32, u32 v) {
  const u32* all = emulator::exchange(v);
  return *std::max_element(all, all + 32);
}

inline int __reduce_add_sync(u32, int v) {
  const int* all = emulator::exchange(v);
  return std::accumulate(all, all + 32, 0);
}

inline u32 __reduce_or_sync(u32, u32 v) {
  const u32* all = emulator::exchange(v);
  return std::accumulate(all, all + 32, 0u, [](u32 a, u32 b) { return a | b; });
}

inline bool __any_sync(u32 mask, bool v) { return __reduce_max_sync(mask, v); }
inline u32 __reduce_min_sync(u32 mask, u32 v) { return ~__reduce_max_sync(mask, ~v); }

inline u32 __ballot_sync(u32 mask, bool holds) {
  return __reduce_or_sync(mask, (u32)holds << threadIdx.x % 32);
}
