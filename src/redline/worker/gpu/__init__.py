"""The worker for a GPU."""

__all__: list[str] = []
