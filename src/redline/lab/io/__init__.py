"""Reads users' files, and writes files and tables."""

__all__: list[str] = []
