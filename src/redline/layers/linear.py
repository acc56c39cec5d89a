"""A linear layer whose weights are packed for one device."""

from collections.abc import Callable

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.interface import Kernels, Packed


class Linear:
    """Multiplies one input by several matrices, and returns the results side by side.

    `packs` has one entry for each run of matrices that share a format, and each takes one GEMM.
    """

    def __init__(self, kernels: Kernels, packs: list[Packed]) -> None:
        self._kernels, self.packs = kernels, packs

    def __call__(self, x: Tensor, count: Tensor, *, fp32: bool = False) -> Tensor:
        return _joined([self._kernels.gemm(x, pack, count, fp32=fp32) for pack in self.packs])

    def block_output(self, x: Tensor, count: Tensor) -> BlockOutput:
        """The same GEMM for a single matrix that ends a block; see `Kernels.gemm_block_output`."""
        (pack,) = self.packs
        return self._kernels.gemm_block_output(x, pack, count)

    def overlapped(self, x: Tensor, count: Tensor, *, fp32: bool = False) -> Callable[[], Tensor]:
        """Returns a function that launches the GEMMs; see `Kernels.gemm_overlapped`."""
        starts = [self._kernels.gemm_overlapped(x, pack, count, fp32) for pack in self.packs]
        return lambda: _joined([start() for start in starts])


def _joined(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
