"""Reads recorded runs from files, and groups them by server configuration and by load."""
