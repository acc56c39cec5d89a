"""A lone token's whole expert layer, in one launch on a GPU."""

__all__: list[str] = []
