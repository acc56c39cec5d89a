"""`--dense-format fp8`: rounds a dense matrix to block FP8 as it is loaded, on its device."""

from collections.abc import Callable
from dataclasses import replace

import torch

from redline.checkpoint.rounding import to_fp8
from redline.checkpoint.slicing import Region, read_shard
from redline.kernels.formats import FP8_BLOCK, Matrix
from redline.spec.errors import CheckpointError
from redline.spec.layers.weights import MatrixSpec, Shard

_WEIGHTS_AT_ONCE = 2**24  # rounding works on fp32 copies, so this bounds their memory


def read_as_fp8(read: Callable[[MatrixSpec], Matrix], spec: MatrixSpec) -> Matrix:
    """A rank rounds every whole block that its shard touches, so all layouts get equal weights."""

    whole = Region(range(spec.rows), range(spec.columns))

    def read_rounded(region: Region) -> Matrix:
        rows, columns = wide = region.widened(FP8_BLOCK, FP8_BLOCK, whole)
        matrix = _round(
            read(replace(spec, shard=None).sharded(rows, columns=columns)), spec.modules[0]
        )
        values = matrix.values[:, *region.within(wide).slices]
        return Matrix("fp8", values.contiguous(), matrix.scales)

    shard = spec.shard or Shard(range(1), (whole.rows,), whole.columns)
    return read_shard(read_rounded, "fp8", shard)


def _round(matrix: Matrix, module: str) -> Matrix:
    _, rows, columns = matrix.shape
    height = max(_WEIGHTS_AT_ONCE // (columns * FP8_BLOCK), 1) * FP8_BLOCK
    values, scales = torch.empty_like(matrix.values, dtype=torch.float8_e4m3fn), []
    for top in range(0, rows, height):
        weight = matrix.values[0, top : top + height]
        if not weight.abs().amax().isfinite():
            raise CheckpointError(f"the weights of {module} hold NaN or infinity")
        rounded = to_fp8(weight)
        assert rounded.scales is not None
        values[:, top : top + height] = rounded.values
        scales.append(rounded.scales)
    return Matrix("fp8", values, torch.cat(scales, 1))
