"""GEMMs for dense layers and MoE experts, on weights that stay quantized."""
