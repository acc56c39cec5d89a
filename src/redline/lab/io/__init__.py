"""Reads users' files, and writes files and tables."""
