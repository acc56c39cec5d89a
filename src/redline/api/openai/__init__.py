"""OpenAI's chat and completions formats."""

__all__: list[str] = []
