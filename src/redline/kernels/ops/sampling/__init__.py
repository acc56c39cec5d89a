"""Sampling: turns logits into tokens and logprobs."""
