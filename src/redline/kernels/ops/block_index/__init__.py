"""The queries and keys of an indexer that scores blocks of tokens, as in Qwen4."""
