"""Sampling: turns logits into tokens and logprobs."""

__all__: list[str] = []
