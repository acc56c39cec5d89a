"""Sends requests to any OpenAI or SGLang server, and reads its replies and status pages."""
