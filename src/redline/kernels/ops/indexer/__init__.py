"""Scores cached entries, and picks those that a token attends to."""

__all__: list[str] = []
