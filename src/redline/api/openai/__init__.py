"""OpenAI's chat and completions formats."""
