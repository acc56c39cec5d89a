from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.interface import Kernels, Packed
from redline.layers.loader import Loader
from redline.spec.weights import MatrixSpec, Role


class Linear:
    """Products of one input with the modules of `rows`, side by side.

    A rank may keep only some rows of each module, or only the columns of its part of the input.
    """

    def __init__(
        self,
        loader: Loader,
        rows: Mapping[str, int],
        columns: int,
        role: Role,
        *kept_rows: range,
        kept_columns: range | None = None,
    ) -> None:
        specs = [
            MatrixSpec((module,), count, columns, role).sharded(
                kept_rows[number] if kept_rows else range(count), columns=kept_columns
            )
            for number, (module, count) in enumerate(rows.items())
        ]
        self._packs = loader.pack(*specs)
        self._scores = role == "router" and len(self._packs) == 1

    @property
    def whole(self) -> Packed | None:
        """The weights, if all the modules have one format."""
        return self._packs[0] if len(self._packs) == 1 else None

    def __call__(self, kernels: Kernels, x: Tensor, count: Tensor, *, fp32: bool = False) -> Tensor:
        if self._scores:
            return kernels.router_logits(x, self._packs[0], count)
        return _joined([kernels.gemm(x, pack, count, fp32=fp32) for pack in self._packs])

    def branch(self, kernels: Kernels, x: Tensor, count: Tensor) -> BlockOutput:
        """For a single module that ends a block."""
        (pack,) = self._packs
        return kernels.gemm_block_output(x, pack, count)

    def overlapped(
        self, kernels: Kernels, x: Tensor, count: Tensor, *, fp32: bool = False
    ) -> Callable[[], Tensor]:
        """See `Kernels.gemm_overlapped`."""
        starts = [kernels.gemm_overlapped(x, pack, count, fp32) for pack in self._packs]
        return lambda: _joined([start() for start in starts])


def _joined(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def output_projection(loader: Loader, name: str, hidden: int, heads: int, width: int) -> Linear:
    """Takes this rank's heads, so its result is a part of a sum."""
    own = loader.ranks.place.attention.of(heads, width)
    return Linear(loader, {name: hidden}, heads * width, "attention", kept_columns=own)
