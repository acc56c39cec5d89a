"""Process groups, the sums between ranks, and caches on their way between servers."""

__all__: list[str] = []
