"""Which settings hold, and why, from a server, a log or a launch command."""

__all__: list[str] = []
