"""Tokenizes only what is new in a prompt, with the same ids as tokenizing all of it."""
