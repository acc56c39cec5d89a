// One wrapper per PTX instruction (sm_90 and later). Kernels hold no other assembly, so the tests
// can run them on a CPU by replacing this file and the generated wgmma.cuh.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define DYNAMIC_SHARED(name) extern __shared__ __align__(1024) u8 name[]

// Programmatic dependent launch. pdl_release() lets the next kernel start early; pdl_wait()
// returns once the previous kernel has ended and its writes are visible.
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void pdl_release() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// The SM's clock.
DEVICE u32 cycles() {
  u32 r;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(r)::"memory");
  return r;
}

// Waits for the whole warp, and returns true in one lane. Use it around a bulk copy or a barrier's
// initialization. Those take their operands from the warp's uniform registers, and under `lane ==
// 0` the compiler would emit a slow loop over the lanes.
DEVICE bool elect_one() {
  u32 r;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
               : "=r"(r)::"memory");
  return r;
}

// Call this in a loop that polls for what another block of the same launch will write. If that
// block has not been given an SM after many seconds, it never will be, and a fault is better than a
// hang.
DEVICE void trap_if_stuck(int tries) {
  if (tries > 1 << 26) asm volatile("trap;");
}

// Returns `barrier` with a false dependency on `result`, so that the barrier is not touched until
// the instruction that gives `result` has read its operands. `zero` must be 0, from an expression
// that the compiler cannot prove to be 0.
DEVICE u64* after_result(u64* barrier, u32 result, int zero) { return barrier + (result & zero); }

// ---- Arithmetic

DEVICE u32 mul_bf16x2(u32 a, u32 b) {
  u32 r;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}

// Multiplies both halves of `a` by one half of `b`.
template <int HALF>
DEVICE u32 mul_bf16x2_by(u32 a, u32 b) {
  u32 r;
  asm("{.reg .b16 h<2>; .reg .b32 both; mov.b32 {h0, h1}, %2; mov.b32 both, {h%3, h%3};"
      "mul.rn.bf16x2 %0, %1, both;}"
      : "=r"(r)
      : "r"(a), "r"(b), "n"(HALF));
  return r;
}

// Subtracts one half of `b` from both halves of `a`.
template <int HALF>
DEVICE u32 sub_bf16x2_by(u32 a, u32 b) {
  u32 r;
  asm("{.reg .b16 h<2>; .reg .b32 both; mov.b32 {h0, h1}, %2; mov.b32 both, {h%3, h%3};"
      "sub.rn.bf16x2 %0, %1, both;}"
      : "=r"(r)
      : "r"(a), "r"(b), "n"(HALF));
  return r;
}

// (a & mask) | b in one instruction. The compiler would use two when `mask` and `b` are constants.
DEVICE u32 mask_or(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// Sign-extends the two bytes of one half of `v` to 16 bits each.
template <int HALF>
DEVICE u32 sign_extend_bytes(u32 v) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(v) : "n"(HALF ? 0xb3a2 : 0x9180));
  return v;
}

DEVICE u32 to_bf16x2(float low, float high) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}

// The conversion saturates at ±65,504.
DEVICE u32 to_fp16x2(float low, float high) {
  u32 r;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}

// Widens two e4m3 numbers, exactly.
DEVICE u32 e4m3x2_to_fp16x2(u16 pair) {
  u32 r;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(pair));
  return r;
}

// The same for four. It saves the shift that the upper two would need.
DEVICE void e4m3x4_to_fp16x2(u32& low, u32& high, u32 four) {
  asm("{.reg .b16 h<2>; mov.b32 {h0, h1}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, h0; cvt.rn.f16x2.e4m3x2 %1, h1;}"
      : "=r"(low), "=r"(high)
      : "r"(four));
}

// One half of a pair of fp16 numbers.
DEVICE float fp16_half(u32 pair, int half) {
  float r;
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"((u16)(pair >> 16 * half)));
  return r;
}

// The conversion saturates at ±448.
DEVICE u32 to_e4m3x2(float low, float high) {
  u16 r;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(r) : "f"(high), "f"(low));
  return r;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// ---- Global memory

// Loads data that another kernel or block has written. It reads L2, since L1 may hold an older
// value.
DEVICE u32 load_fresh(const u32* p) {
  u32 r;
  asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(r) : "l"(p) : "memory");
  return r;
}

DEVICE uint2 load_fresh(const uint2* p) {
  uint2 r;
  asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2];" : "=r"(r.x), "=r"(r.y) : "l"(p) : "memory");
  return r;
}

DEVICE uint4 load_fresh(const uint4* p) {
  uint4 r;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(p)
               : "memory");
  return r;
}

// Stores eight bytes atomically: another block sees all of them or none.
DEVICE void store_whole(u64* p, u64 v) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(p), "l"(v) : "memory");
}

DEVICE u64 load_whole(const u64* p) {
  u64 r;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(r) : "l"(p) : "memory");
  return r;
}

// The same for other GPUs and the host. A pair is two atomic accesses, in either order.
DEVICE void store_system(u64* p, u64 v) {
  asm volatile("st.relaxed.sys.global.b64 [%0], %1;" ::"l"(p), "l"(v) : "memory");
}

DEVICE u64 load_system(const u64* p) {
  u64 r;
  asm volatile("ld.relaxed.sys.global.b64 %0, [%1];" : "=l"(r) : "l"(p) : "memory");
  return r;
}

DEVICE void store_system_pair(u64* p, u64 first, u64 second) {
  asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(p), "l"(first), "l"(second)
               : "memory");
}

DEVICE void load_system_pair(u64* r, const u64* p) {
  asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(r[0]), "=l"(r[1])
               : "l"(p)
               : "memory");
}

// Call this in a loop that polls for what another rank will write. Only the emulator needs it.
DEVICE void between_polls() {}

DEVICE void prefetch_line(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

DEVICE void prefetch_l2(const void* p, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(bytes));
}

// An atomic add with acquire and release order. It publishes what this block wrote before, and
// makes visible what earlier callers published. Returns the old value.
DEVICE int add_and_publish(int* p, int amount) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(p), "r"(amount)
               : "memory");
  return before;
}

// __syncthreads() for the first COUNT threads.
template <int COUNT>
DEVICE void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
}

// ---- Shared memory: barriers, and copies that complete on them

DEVICE u32 shared_address(const void* p) { return __cvta_generic_to_shared(p); }

DEVICE void barrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

// The condition is a predicate here, because a branch between two wgmmas makes each wait for the
// one before.
DEVICE void barrier_arrive(u64* barrier, bool condition = true) {
  asm volatile(
      "{.reg .pred go; setp.ne.b32 go, %1, 0; @go mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(
          shared_address(barrier)),
      "r"((int)condition)
      : "memory");
}

// Arrives, and holds the phase open until bulk copies have delivered `bytes`.
DEVICE void barrier_expect(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

// Arrives once this thread's copy_async calls have landed.
DEVICE void barrier_arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

DEVICE void barrier_wait(u64* barrier, int parity) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      "@!done bra again;}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// Orders ordinary accesses to shared memory before those of the copy engine and of wgmma.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The cache policy for data that is read once: L2 evicts it first.
DEVICE u64 streaming_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE u64 normal_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE void copy_bulk(void* to, const void* from, int bytes, u64* barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

DEVICE void copy_async_4(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

DEVICE void copy_async_16(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// Returns once this thread's copy_async calls have landed.
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Tensor cores

// Loads four 8 x 8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void load_matrices(u32* r, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_matrices_transposed(u32* r, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

// The reverse of the two loads.
DEVICE void store_matrices(void* row, const u32* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(shared_address(row))
               : "memory");
}

DEVICE void store_matrices_transposed(void* row, const u32* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(shared_address(row))
               : "memory");
}

// Transposes an 8 x 8 matrix, of which lane 4 g + t holds row g, columns 2 t and 2 t + 1.
DEVICE u32 transpose_matrix(u32 v) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(v));
  return v;
}

// c[16 x 8] += a[16 x 16] b[16 x 8] in bf16. Lane 4 g + t holds
//   a[0], a[2]: row g      a[1], a[3]: row g + 8      b0, b1: column g
//   a[0], a[1], b0: k = 2t, 2t + 1                    a[2], a[3], b1: k = 2t + 8, 2t + 9
//   c[i]: row g + 8 (i / 2), column 2t + i % 2
DEVICE void mma(float* c, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same in fp16.
DEVICE void mma_fp16(float* c, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same as mma() in e4m3, for 32 columns. A register has four adjacent k instead of two.
DEVICE void mma_e4m3(float* c, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// ---- Hopper only

// Named barriers with which two warp groups take turns at the tensor cores (ping-pong scheduling).
DEVICE void wait_for_turn(int group) {
  asm volatile("bar.sync %0, 256;" ::"r"(2 + group) : "memory");
}
DEVICE void give_turn(int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(2 + group) : "memory");
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a register's uses across wgmma_begin() or wgmma_wait().
DEVICE void pin(float& r) { asm volatile("" : "+f"(r)::"memory"); }
DEVICE void pin(u32& r) { asm volatile("" : "+r"(r)::"memory"); }

template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
