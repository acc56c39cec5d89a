"""Weights and the kernels that apply them."""

__all__: list[str] = []
