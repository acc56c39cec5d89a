// The rest of ptx.cuh: accesses at system scope, to memory that other ranks have mapped.
#pragma once
#include "ptx.cuh"

// Atomic for other GPUs and the host too. A pair is two atomic accesses, in either order.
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
