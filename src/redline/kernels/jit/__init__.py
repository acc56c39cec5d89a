"""What the CPU kernels are built from: Numba compilation, SIMD and threads."""
