"""Runs a benchmark, and computes its figures."""

__all__: list[str] = []
