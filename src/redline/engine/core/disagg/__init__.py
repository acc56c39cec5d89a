"""Disaggregated serving: prefill and decode run on different servers."""

__all__: list[str] = []
