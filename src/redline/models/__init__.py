"""One file per model family, composed from layers."""

__all__: list[str] = []
