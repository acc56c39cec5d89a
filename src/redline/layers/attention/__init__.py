"""One module for each attention kind."""

__all__: list[str] = []
