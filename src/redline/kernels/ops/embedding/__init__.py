"""The embedding lookup, and the gathering of the rows whose logits are wanted."""

__all__: list[str] = []
