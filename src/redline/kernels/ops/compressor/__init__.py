"""Pools blocks of tokens into cached entries."""

__all__: list[str] = []
