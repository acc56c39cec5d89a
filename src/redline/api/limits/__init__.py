"""Bounds what clients can make the server hold: connections, bodies and requests."""
