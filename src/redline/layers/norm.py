from torch import Tensor

from redline.checkpoint.wanted import TensorSpec
from redline.kernels.batch import Branch
from redline.kernels.interface import Kernels
from redline.layers.loader import Loader
from redline.spec.shape import ModelShape


class AddNorm:
    """Adds the previous branch to the residual, in place, and returns the residual's RMS norm."""

    def __init__(self, loader: Loader, name: str, shape: ModelShape) -> None:
        self._weight = loader.tensor(TensorSpec(f"{name}.weight", (shape.hidden,), "norm"))
        self._multiplier = shape.residual_multiplier
        self._eps = shape.norm_eps

    def __call__(
        self, kernels: Kernels, residual: Tensor, branch: Branch | None, count: Tensor
    ) -> Tensor:
        return kernels.add_norm(residual, branch, self._multiplier, self._weight, self._eps, count)
