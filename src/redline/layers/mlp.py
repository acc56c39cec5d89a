import math

from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.kernels.interface import Kernels, Packed
from redline.layers.loader import Loader
from redline.spec.weights import MatrixSpec

PROJECTIONS = "gate_proj", "up_proj", "down_proj"


def load_mlp(
    loader: Loader,
    name: str,
    hidden: int,
    width: int,
    names: tuple[str, str, str] = PROJECTIONS,
    limit: float = math.inf,
) -> tuple[Packed, Packed]:
    """Gate with up, and down. Each rank has a slice of the width."""
    own = loader.ranks.place.tensor.of(width)
    sizes = (width, hidden), (width, hidden), (hidden, width)
    gate, up, down = (
        MatrixSpec((f"{name}.{projection}",), *size, "mlp")
        for projection, size in zip(names, sizes, strict=True)
    )
    (inner,) = loader.pack(gate.sharded(own), up.sharded(own), gated=True, limit=limit)
    return inner, loader.pack(down.sharded(columns=own))[0]


class Mlp:
    """down(silu(gate x) * up x)."""

    def __init__(self, loader: Loader, name: str, hidden: int, width: int) -> None:
        self._up, self._down = load_mlp(loader, name, hidden, width)

    def __call__(self, kernels: Kernels, x: Tensor, batch: Batch) -> BlockOutput:
        inner = kernels.gemm(x, self._up, batch.count)
        return BlockOutput(kernels.gemm(inner, self._down, batch.count))
