"""The worker for the CPU."""

__all__: list[str] = []
