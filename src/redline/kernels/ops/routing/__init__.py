"""Choosing each token's experts."""

__all__: list[str] = []
