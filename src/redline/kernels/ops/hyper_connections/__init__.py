"""Hyper-connections, which mix a residual of several streams."""

__all__: list[str] = []
