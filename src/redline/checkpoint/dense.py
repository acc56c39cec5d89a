"""Rounds a matrix to block FP8 as it is loaded, on its device, as `--dense-format fp8` does."""

from collections.abc import Callable
from dataclasses import replace

import torch

from redline.checkpoint.rounding import largest_magnitude, to_fp8
from redline.checkpoint.slicing import Region, read_shard
from redline.kernels.formats import FP8_BLOCK, Matrix
from redline.spec.layers.weights import MatrixSpec, Shard

_WEIGHTS_AT_ONCE = 2**24  # rounding works on fp32 copies, so this bounds their memory


def read_as_fp8(read: Callable[[MatrixSpec], Matrix], spec: MatrixSpec) -> Matrix:
    """A rank rounds every whole block that its shard touches, so all layouts get equal weights."""
    whole = Region(range(spec.rows), range(spec.columns))
    shard = spec.shard or Shard(range(len(spec.modules)), (whole.rows,), whole.columns)

    def read_rounded(region: Region) -> Matrix:
        rows, columns = wide = region.widened(FP8_BLOCK, FP8_BLOCK, whole)
        part = replace(spec, shard=None).sharded(rows, columns=columns, experts=shard.experts)
        matrix = _round(read(part), spec.modules[0])
        values = matrix.values[:, *region.within(wide).slices]
        return Matrix("fp8", values.contiguous(), matrix.scales)

    return read_shard(read_rounded, "fp8", shard)


def _round(matrix: Matrix, module: str) -> Matrix:
    """Several experts must have whole blocks of rows, since they are rounded as one matrix."""
    experts, rows, columns = matrix.shape
    assert experts == 1 or not rows % FP8_BLOCK
    height = max(_WEIGHTS_AT_ONCE // (columns * FP8_BLOCK), 1) * FP8_BLOCK
    weights, scales = matrix.values.flatten(0, 1), []
    values = torch.empty_like(weights, dtype=torch.float8_e4m3fn)
    for top in range(0, len(weights), height):
        weight = weights[top : top + height]
        largest_magnitude(module, weight)  # refuses NaN and infinity
        rounded = to_fp8(weight)
        assert rounded.scales is not None
        values[top : top + height] = rounded.values[0]
        scales.append(rounded.scales[0])
    by_expert = (each.unflatten(0, (experts, -1)) for each in (values, torch.cat(scales)))
    return Matrix("fp8", *by_expert)
