"""The model runner for the CPU."""

__all__: list[str] = []
