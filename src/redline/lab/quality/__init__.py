"""Measures how far one server's predictions are from another's, on the same text."""
