"""GEMMs for dense layers and MoE experts, on weights that stay quantized."""

__all__: list[str] = []
