"""Sockets, message framing and child processes."""
