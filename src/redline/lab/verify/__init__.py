"""Checks that a server answers under load as it does when idle."""

__all__: list[str] = []
