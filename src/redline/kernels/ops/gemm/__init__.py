"""Dense and expert matrix products, on weights that stay quantized."""

__all__: list[str] = []
