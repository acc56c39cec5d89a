"""Causal grouped-query attention (GQA) over the paged KV cache."""

__all__: list[str] = []
