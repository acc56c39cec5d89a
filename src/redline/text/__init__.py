"""Tokenizer, chat templates and stop strings."""
