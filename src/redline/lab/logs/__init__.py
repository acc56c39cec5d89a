"""Reads the logs of Redline, SGLang and vLLM in one pass and in constant memory."""
