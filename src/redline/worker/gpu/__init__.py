"""The model runner for a GPU."""

__all__: list[str] = []
