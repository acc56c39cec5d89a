"""Measures the live sides of a comparison: running servers, and commands that start one."""

__all__: list[str] = []
