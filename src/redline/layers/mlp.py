from torch import Tensor

from redline.kernels.batch import Batch, Branch
from redline.kernels.interface import Kernels
from redline.layers.linear import Linear
from redline.layers.loader import Loader


class Mlp:
    """down(silu(gate x) * up x)."""

    def __init__(self, loader: Loader, name: str, hidden: int, width: int) -> None:
        rows = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._up = Linear(loader, rows, hidden, "mlp", gated=True)
        self._down = Linear(loader, {f"{name}.down_proj": hidden}, width, "mlp")

    def __call__(self, kernels: Kernels, x: Tensor, batch: Batch) -> Branch:
        return Branch(self._down(kernels, self._up(kernels, x, batch.count), batch.count))
