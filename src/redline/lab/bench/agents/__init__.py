"""The `agentic` dataset: long conversations with waits, drawn at random or replayed from traces."""
