"""Weights and the kernels that apply them."""
