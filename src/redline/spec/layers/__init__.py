"""The parts that layers are described with: weights, rope, cached rows, and the MLP blocks."""
