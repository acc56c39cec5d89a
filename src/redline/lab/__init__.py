"""Measures any OpenAI or SGLang server. Speaks only HTTP, and never imports torch."""

__all__: list[str] = []
