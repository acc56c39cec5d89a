"""Checks each GPU kernel against its reference, and its bits across batch sizes."""

__all__: list[str] = []
