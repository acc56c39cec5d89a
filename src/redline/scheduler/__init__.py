"""Requests, admission, pages and the prefix cache."""
