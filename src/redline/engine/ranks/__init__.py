"""A process for each rank: how they are started, what they do, and how the core drives them."""

__all__: list[str] = []
