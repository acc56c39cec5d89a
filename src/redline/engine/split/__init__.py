"""Prefill and decode on different servers. `scheduler/bundles.py` has what moves between them."""

__all__: list[str] = []
