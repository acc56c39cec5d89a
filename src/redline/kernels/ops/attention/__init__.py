"""Causal attention over the paged cache."""

__all__: list[str] = []
