from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.interface import Kernels
from redline.layers.loader import Loader
from redline.spec.shape import ModelShape
from redline.spec.weights import TensorSpec


def load_gain(loader: Loader, name: str, width: int, shape: ModelShape) -> Tensor:
    """What an RMS norm multiplies by."""
    if shape.centred_norms:
        return 1 + loader.tensor(TensorSpec(f"{name}.weight", (width,), "offset"))
    return loader.tensor(TensorSpec(f"{name}.weight", (width,), "norm"))


class AddNorm:
    """Adds the previous branch to the residual, in place, and returns the residual's RMS norm."""

    def __init__(self, loader: Loader, name: str, shape: ModelShape) -> None:
        loader.require("add_norm")
        self._weight = load_gain(loader, name, shape.hidden, shape)
        self._multiplier = shape.residual_multiplier
        self._eps = shape.norm_eps

    def __call__(
        self, kernels: Kernels, residual: Tensor, branch: BlockOutput | None, count: Tensor
    ) -> Tensor:
        return kernels.add_norm(residual, branch, self._multiplier, self._weight, self._eps, count)
