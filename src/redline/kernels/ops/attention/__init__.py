"""Causal grouped-query attention (GQA) over the paged KV cache."""
