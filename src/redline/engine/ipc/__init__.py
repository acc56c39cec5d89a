"""Sockets, message framing and child processes."""

__all__: list[str] = []
