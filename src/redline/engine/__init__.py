"""Starts the processes and runs the step loop."""

__all__: list[str] = []
