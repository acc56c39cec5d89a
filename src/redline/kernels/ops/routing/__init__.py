"""MoE routing: selects each token's experts, and their weights."""
