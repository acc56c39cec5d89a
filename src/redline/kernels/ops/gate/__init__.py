"""Multiplication by a sigmoid gate. This is for the CPU; the GPU fuses it into other kernels."""
