"""A step's tokens to their embeddings."""

__all__: list[str] = []
