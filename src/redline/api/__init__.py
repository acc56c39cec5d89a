"""HTTP routes, wire formats and metrics."""

__all__: list[str] = []
