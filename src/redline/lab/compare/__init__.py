"""Whether one server is faster than another, and how sure that is."""

__all__: list[str] = []
