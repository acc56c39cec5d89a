"""The dense MLP."""

from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.layers.loader import Loaded


class Mlp:
    """down(silu(gate x) * up x). The first GEMM also applies the activation."""

    def __init__(self, weights: Loaded) -> None:
        self._up, self._down = weights["up"], weights["down"]

    def __call__(self, x: Tensor, batch: Batch) -> BlockOutput:
        return BlockOutput(self._down(self._up(x, batch.count), batch.count))
