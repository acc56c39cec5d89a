"""Anthropic's Messages format."""

__all__: list[str] = []
