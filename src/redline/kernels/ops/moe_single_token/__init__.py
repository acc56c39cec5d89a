"""A whole MoE layer for a single token, in one launch on a GPU."""
