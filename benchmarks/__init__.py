"""Kernels and whole servers, timed beside their peers and the hardware floor."""
