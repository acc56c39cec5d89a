"""Tool calls: the readers and grammar rules for each kind of syntax, and the tools' schemas."""

__all__: list[str] = []
