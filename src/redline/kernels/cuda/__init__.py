"""Compiling and launching CUDA C++, and the headers that every kernel shares."""
