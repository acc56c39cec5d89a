"""Starts and stops the engine core, as a child process or a thread."""
