"""The parts that layers are described with: weights, rope, cached rows, and the MLP blocks."""

__all__: list[str] = []
