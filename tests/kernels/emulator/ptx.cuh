// Stands in for kernels/cuda/ptx.cuh: each instruction as the PTX manual describes it.
// Copies land at once, so this finds wrong indices and deadlocks, but not every race.
#pragma once
#include <unistd.h>

#include "threads.h"

inline void pdl_wait() {}
inline void pdl_release() {}
inline u32 cycles() {
  static u32 now;
  return now += 50;
}
inline bool elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }
inline void trap_if_stuck(int) { emulator::polled = true, emulator::give_way(); }
inline u64* after_result(u64* barrier, u32, int) { return emulator::end_reading(), barrier; }
inline void store_whole(u64* p, u64 v) { emulator::published_words += std::exchange(*p, v) != v; }
inline u64 load_whole(const u64* p) { return *p; }
inline void store_system(u64* p, u64 v) { __atomic_store_n(p, v, __ATOMIC_RELAXED); }
inline u64 load_system(const u64* p) { return __atomic_load_n(p, __ATOMIC_RELAXED); }
inline void store_system_pair(u64* p, u64 first, u64 second) {
  emulator::require((size_t)p % 16 == 0, "misaligned address");
  store_system(p + 1, second), store_system(p, first);
}
inline void load_system_pair(u64* r, const u64* p) {
  r[1] = load_system(p + 1), r[0] = load_system(p);
}
// The other ranks are processes, which may need this core.
inline void between_polls() {
  static u32 polls;
  if (++polls % blockDim.x == 0) usleep(20);
  emulator::events++, emulator::give_way();
}
inline void fence_async() { emulator::end_reading(); }
inline void wait_for_copies() {}
inline void prefetch_line(const void*) {}
inline void prefetch_l2(const void*, int bytes) {
  emulator::require(bytes % 16 == 0, "odd prefetch");
}
inline u64 streaming_policy() { return 0; }
inline u64 normal_policy() { return 0; }
inline void wait_for_turn(int) {}
inline void give_turn(int) {}
inline void wgmma_begin() {}
inline void wgmma_commit() {}
template <int>
void wgmma_wait() {
  emulator::end_reading();
  __syncwarp();
}
template <int>
void shrink_registers() {}
template <int>
void grow_registers() {}
template <typename T>
void pin(T&) {}
template <int COUNT>
void sync_first() {
  emulator::meet(emulator::first_threads, COUNT);
}
inline int add_and_publish(int* p, int amount) { return atomicAdd(p, amount); }

inline float bf16_half(u32 pair, int half) { return __uint_as_float(pair >> 16 * half << 16); }

inline u32 round_to_bf16(float v) {
  const u32 bits = __float_as_uint(v);
  return v != v ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 to_bf16x2(float low, float high) {
  return round_to_bf16(low) | round_to_bf16(high) << 16;
}

inline u32 mul_bf16x2(u32 a, u32 b) {
  return to_bf16x2(bf16_half(a, 0) * bf16_half(b, 0), bf16_half(a, 1) * bf16_half(b, 1));
}

template <int HALF>
u32 mul_bf16x2_by(u32 a, u32 b) {
  return mul_bf16x2(a, __byte_perm(b, 0, HALF ? 0x3232 : 0x1010));
}

template <int HALF>
u32 sub_bf16x2_by(u32 a, u32 b) {
  return to_bf16x2(bf16_half(a, 0) - bf16_half(b, HALF), bf16_half(a, 1) - bf16_half(b, HALF));
}

inline u32 mask_or(u32 a, u32 mask, u32 b) { return (a & mask) | b; }

template <int HALF>
u32 sign_extend_bytes(u32 v) {
  return (u16)(signed char)(v >> 16 * HALF) | (u16)(signed char)(v >> 16 * HALF + 8) << 16;
}

inline float from_e4m3(u8 code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float size = exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9);
  return (code & 127) == 127 ? NAN : code >> 7 ? -size : size;
}

inline u32 round_to_e4m3(float v) {
  if (v != v) return 0x7f;
  const float size = fminf(fabsf(v), 448.f);
  const int exponent = size < 0x1p-6f ? -6 : ilogbf(size);
  return std::signbit(v) << 7 | (exponent + 6) * 8 + (int)nearbyintf(ldexpf(size, 3 - exponent));
}

inline u32 to_e4m3x2(float low, float high) {
  return round_to_e4m3(low) | round_to_e4m3(high) << 8;
}

inline u32 round_to_fp16(float v) {
  if (v != v) return 0x7fff;
  const float size = fminf(fabsf(v), 65504.f);
  const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  const int bits = (exponent + 14) * 1024 + (int)nearbyintf(ldexpf(size, 10 - exponent));
  return std::signbit(v) << 15 | bits;
}

inline u32 to_fp16x2(float low, float high) {
  return round_to_fp16(low) | round_to_fp16(high) << 16;
}

inline float fp16_half(u32 pair, int half) {
  const u32 bits = pair >> 16 * half, size = bits & 0x7fff;
  const float value = size < 0x400    ? size * 0x1p-24f
                      : size < 0x7c00 ? __uint_as_float((size << 13) + (112 << 23))
                                      : __uint_as_float(size << 13 | 0x7f800000);
  return bits & 0x8000 ? -value : value;
}

inline u32 e4m3x2_to_fp16x2(u16 pair) {
  auto widen = [](u32 code) {
    return (code & 0x7f) == 0x7f ? NAN : fp16_half((code & 0x80) << 8 | (code & 0x7f) << 7, 0) * 256;
  };
  return to_fp16x2(widen(pair & 0xff), widen(pair >> 8));
}

inline void e4m3x4_to_fp16x2(u32& low, u32& high, u32 four) {
  low = e4m3x2_to_fp16x2(four), high = e4m3x2_to_fp16x2(four >> 16);
}

inline float fast_exp2(float x) { return x < -126.f ? 0.f : exp2f(x); }
inline float fast_reciprocal(float x) { return 1.f / x; }

inline void require_aligned(const void* p, int bytes) {
  emulator::require((size_t)p % bytes == 0, "misaligned address");
}

template <typename T>
T load_fresh(const T* p) {
  require_aligned(p, sizeof(T));
  return *p;
}

struct Barrier {
  int bytes : 28, phase : 4;
  short expected, pending;
};

inline void barrier_update(u64* p, int arrivals, int bytes) {
  Barrier& b = *(Barrier*)p;
  b.pending -= arrivals, b.bytes += bytes, emulator::events++;
  emulator::require(b.pending >= 0, "too many arrivals at a barrier");
  if (!b.pending && !b.bytes) b.pending = b.expected, b.phase ^= 1;
}

inline void barrier_init(u64* p, short arrivals) {
  require_aligned(p, 8);
  *(Barrier*)p = {0, 0, arrivals, arrivals};
}

inline void barrier_arrive(u64* p, bool condition = true) {
  if (condition) barrier_update(p, 1, 0);
}

inline void barrier_arrive_after_copies(u64* p) { barrier_update(p, 1, 0); }
inline void barrier_expect(u64* p, int bytes) { barrier_update(p, 1, bytes); }

inline void barrier_wait(u64* p, int parity) {
  while (((Barrier*)p)->phase == parity) emulator::give_way();
  emulator::start_reading(p);
}

inline void copy_aligned(void* to, const void* from, int bytes, int alignment) {
  require_aligned(to, alignment), require_aligned(from, alignment);
  memcpy(to, from, bytes);
}

inline void copy_async_4(void* to, const void* from) { copy_aligned(to, from, 4, 4); }
inline void copy_async_16(void* to, const void* from) { copy_aligned(to, from, 16, 16); }

inline void copy_bulk(void* to, const void* from, int bytes, u64* barrier, u64) {
  emulator::require(bytes % 16 == 0, "odd bulk copy");
  emulator::require(!emulator::readers[barrier], "a bulk copy can overtake reads with no fence");
  copy_aligned(to, from, bytes, 16);
  barrier_update(barrier, 0, -bytes);
}

inline u32 shared_address(const void* p) { return (const u8*)p - dynamic_shared; }

inline void load_matrices(u32* r, const void* row) {
  const uint4* rows = emulator::exchange(load_fresh((const uint4*)row));
  const int lane = threadIdx.x % 32;
  for (int m = 0; m < 4; m++) r[m] = ((const u32*)&rows[8 * m + lane / 4])[lane % 4];
}

inline void load_matrices_transposed(u32* r, const void* row) {
  const uint4* rows = emulator::exchange(load_fresh((const uint4*)row));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int m = 0; m < 4; m++)
    r[m] = ((const u16*)&rows[8 * m + 2 * t])[g] | ((const u16*)&rows[8 * m + 2 * t + 1])[g] << 16;
}

inline u32 transpose_matrix(u32 v) {
  const u16* matrix = (const u16*)emulator::exchange(v);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  return matrix[16 * t + g] | matrix[16 * t + 8 + g] << 16;
}

inline void store_matrices(void* row, const u32* r) {
  require_aligned(row, 16);
  u32* const* rows = emulator::exchange((u32*)row);
  const int lane = threadIdx.x % 32;
  for (int m = 0; m < 4; m++) rows[8 * m + lane / 4][lane % 4] = r[m];
}

inline void store_matrices_transposed(void* row, const u32* r) {
  u32 transposed[4];
  for (int m = 0; m < 4; m++) transposed[m] = transpose_matrix(r[m]);
  store_matrices(row, transposed);
}

// mma.cpp defines the tensor cores' instructions.
void mma(float* c, const u32* a, u32 b0, u32 b1);
void mma_fp16(float* c, const u32* a, u32 b0, u32 b1);
void mma_e4m3(float* c, const u32* a, u32 b0, u32 b1);

namespace emulator {
void wgmma(float* c, int columns, const u32* a, u64 b, bool transposed, bool fp16, bool add);
void wgmma_shared(float* c, int columns, u64 a, u64 b, bool fp16, bool add);
void wgmma_e4m3(float* c, int columns, u64 a, u64 b, bool add);
}  // namespace emulator

template <int N, int TRANSPOSED, bool FP16 = false>
void wgmma(float* c, const u32* a, u64 b, bool add = true) {
  emulator::wgmma(c, N, a, b, TRANSPOSED, FP16, add);
}

template <int N, bool FP16 = false>
void wgmma_shared(float* c, u64 a, u64 b, bool add) {
  emulator::wgmma_shared(c, N, a, b, FP16, add);
}

template <int N>
void wgmma_e4m3(float* c, u64 a, u64 b, bool add) {
  emulator::wgmma_e4m3(c, N, a, b, add);
}
