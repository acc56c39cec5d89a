from torch import Tensor

from redline.checkpoint.wanted import MatrixSpec
from redline.kernels.batch import Batch, Branch
from redline.kernels.interface import Kernels, Packed
from redline.layers.loader import Loader


def load_mlp(loader: Loader, name: str, hidden: int, width: int) -> tuple[Packed, Packed]:
    """Gate with up, and down."""

    def spec(projection: str, rows: int, columns: int) -> MatrixSpec:
        return MatrixSpec((f"{name}.{projection}_proj",), rows, columns, "mlp")

    (up,) = loader.pack(spec("gate", width, hidden), spec("up", width, hidden), gated=True)
    (down,) = loader.pack(spec("down", hidden, width))
    return up, down


class Mlp:
    """down(silu(gate x) * up x)."""

    def __init__(self, loader: Loader, name: str, hidden: int, width: int) -> None:
        self._up, self._down = load_mlp(loader, name, hidden, width)

    def __call__(self, kernels: Kernels, x: Tensor, batch: Batch) -> Branch:
        inner = kernels.matmul(x, self._up, batch.count)
        return Branch(kernels.matmul(inner, self._down, batch.count))
