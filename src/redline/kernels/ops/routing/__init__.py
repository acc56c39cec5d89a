"""MoE routing: selects each token's experts, and their weights."""

__all__: list[str] = []
