"""Attention over one cached row a token, which all heads share."""

__all__: list[str] = []
