"""Multiplication by a sigmoid."""

__all__: list[str] = []
