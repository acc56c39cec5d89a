"""Speculation on a GPU: the bookkeeping that keeps drafting and verifying inside the graphs."""

__all__: list[str] = []
