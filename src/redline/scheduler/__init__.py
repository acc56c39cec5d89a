"""Requests, admission, pages and the prefix cache."""

__all__: list[str] = []
