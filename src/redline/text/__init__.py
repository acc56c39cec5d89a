"""Tokenizer, chat templates and stop strings."""

__all__: list[str] = []
