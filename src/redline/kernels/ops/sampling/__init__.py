"""Logits to tokens and logprobs."""

__all__: list[str] = []
