// CUDA's threads, blocks and built-in functions on a CPU. Blocks run one at a time. A block's
// threads are coroutines that give way at every barrier and every exchange within a warp.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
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
static struct {
  u32 x;
} threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int STACK_BYTES = 1 << 17;
struct Thread {
  jmp_buf resume;
  bool started, ended;
  std::vector<int*> unfenced;  // its entries in `readers`
};
struct Meeting {
  int waiting, round;
};
static Thread threads[1024];
static Meeting warps[32], block, first_threads;
// For each barrier that bulk copies complete: the threads that passed it, and have not fenced
// since.
static std::map<u64*, int> readers;
static jmp_buf scheduler;
static std::function<void()> body;
static int alive;
static u64 events;  // grows whenever a waiting thread might be able to go on
static const char* fault;
static char* stacks;
// A block that waits for another is suspended; see `Suspended`.
static bool polled;          // a thread waits for what another block will write
static u64 published_words;  // grows with what blocks write for each other
constexpr const char* TOO_SOON = "blocks wait for each other";

__attribute__((noinline)) inline void give_way() {
  if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void require(bool condition, const char* message) {
  if (condition) return;
  fault = message;
  _longjmp(scheduler, 1);
}

inline void meet(Meeting& meeting, const int& expected) {
  const int round = meeting.round;
  meeting.waiting++, events++;
  while (meeting.round == round)
    if (meeting.waiting >= expected)
      meeting.waiting = 0, meeting.round++;
    else
      give_way();
}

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

inline void start_reading(u64* barrier) {
  if (const auto found = readers.find(barrier); found != readers.end())
    found->second++, threads[threadIdx.x].unfenced.push_back(&found->second);
}

inline void end_reading() {
  for (int* count : threads[threadIdx.x].unfenced) --*count;
  threads[threadIdx.x].unfenced.clear();
}

inline void run_thread() {
  body();
  threads[threadIdx.x].ended = true, alive--, events++;
  _longjmp(scheduler, 1);
}

inline void resume(int index) {
  threadIdx.x = index;
  if (_setjmp(scheduler)) return;
  if (threads[index].started) _longjmp(threads[index].resume, 1);
  threads[index].started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + index * STACK_BYTES, context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

inline void start_block(int count) {
  if (!stacks) stacks = (char*)malloc(1024 * STACK_BYTES);
  alive = count, block = first_threads = {};
  readers.clear();
  for (int i = 0; i < count; i++) threads[i] = {}, warps[i / 32] = {};
}

// Each kernel is a library of its own. A block's whole state, its shared memory included, is that
// library's zero-initialized data, and the threads' stacks.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

struct Suspended {
  std::vector<char> state;

  // The copy takes over what the state owns on the heap.
  Suspended(int count) {
    asm volatile("" ::: "memory");
    state.assign(__bss_start, _end);
    stacks = nullptr;
    new (&readers) decltype(readers);
    for (int i = 0; i < count; i++) new (threads + i) Thread{};
  }

  void restore(int count) const {
    const u64 published = published_words;
    free(stacks), readers.clear();
    for (int i = 0; i < count; i++) threads[i] = {};
    memcpy(__bss_start, state.data(), state.size());
    asm volatile("" ::: "memory");
    published_words = published, fault = nullptr;
  }
};

inline void run_block(int count) {
  while (alive && !fault) {
    const u64 before = events + published_words;
    polled = false;
    for (int i = 0; i < count && !fault; i++) {
      const int index = blockIdx.x % 2 ? count - 1 - i : i;  // neither order may matter
      if (!threads[index].ended) resume(index);
    }
    if (events + published_words == before && !fault) fault = polled ? TOO_SOON : "deadlock";
  }
}

template <typename... Args, size_t... I>
void call(void (*kernel)(Args...), void** values, std::index_sequence<I...>) {
  kernel(*(Args*)values[I]...);
}

}  // namespace emulator

alignas(1024) static u8 dynamic_shared[256 * 1024];

template <typename... Args>
const char* launch(void (*kernel)(Args...), int blocks, int count, int shared, void** values,
                   int given) {
  using namespace emulator;
  if (given != sizeof...(Args)) return "wrong number of arguments";
  body = [=] { call(kernel, values, std::index_sequence_for<Args...>{}); };
  fault = nullptr, gridDim.x = blocks, blockDim.x = count;
  std::vector<Suspended> waiting;
  auto run = [&] {
    run_block(count);
    if (std::count(dynamic_shared + shared, dynamic_shared + shared + 1024, 0xff) < 1024)
      fault = "wrote past the end of shared memory";
    if (fault == TOO_SOON) waiting.emplace_back(count), fault = nullptr;
  };
  for (int i = 0; i < blocks && !fault; i++) {
    blockIdx.x = i;
    memset(dynamic_shared, 0xff, shared + 1024);  // NaN in every type
    start_block(count), run();
  }
  while (!waiting.empty() && !fault) {
    const u64 before = published_words;
    for (const Suspended& each : std::exchange(waiting, {}))
      if (!fault) each.restore(count), run();
    if (!fault && !waiting.empty() && published_words == before) fault = TOO_SOON;
  }
  return fault;
}

using std::max;
using std::min;
inline void __syncthreads() { emulator::meet(emulator::block, emulator::alive); }
inline void __syncwarp() { emulator::exchange(0); }
inline int atomicAdd(int* p, int v) { return (*p += v) - v; }
inline int atomicMax(int* p, int v) { return std::exchange(*p, max(*p, v)); }
inline u32 atomicInc(u32* p, u32 last) { return std::exchange(*p, *p >= last ? 0 : *p + 1); }
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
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
