"""`--dense-format fp8`: rounds a dense matrix to block FP8 as it is loaded, on its device."""

from collections.abc import Callable
from dataclasses import replace

import torch

from redline.checkpoint.cuts import Window, cut_matrix
from redline.checkpoint.rounding import to_fp8
from redline.kernels.formats import FP8_BLOCK, Matrix
from redline.spec.errors import CheckpointError
from redline.spec.weights import MatrixSpec, Shard

_WEIGHTS_AT_ONCE = 2**24  # bounds the temporary memory


def read_as_fp8(read: Callable[[MatrixSpec], Matrix], spec: MatrixSpec) -> Matrix:
    """A rank reads all of each block that its share touches, so every layout rounds alike."""

    def rounded(part: Window) -> Matrix:
        rows, columns = _blocks(part.rows, spec.rows), _blocks(part.columns, spec.columns)
        matrix = _round(
            read(replace(spec, shard=None).sharded(rows, columns=columns)), spec.modules[0]
        )
        top, left = part.rows.start - rows.start, part.columns.start - columns.start
        values = matrix.values[:, top : top + len(part.rows), left : left + len(part.columns)]
        return Matrix("fp8", values.contiguous(), matrix.scales)

    whole = Shard(range(1), (range(spec.rows),), range(spec.columns))
    return cut_matrix(rounded, "fp8", spec.shard or whole)


def _blocks(span: range, size: int) -> range:
    return range(span.start - span.start % FP8_BLOCK, min(span.stop + -span.stop % FP8_BLOCK, size))


def _round(matrix: Matrix, module: str) -> Matrix:
    _, rows, columns = matrix.shape
    height = max(_WEIGHTS_AT_ONCE // (columns * FP8_BLOCK), 1) * FP8_BLOCK
    values, scales = torch.empty_like(matrix.values, dtype=torch.float8_e4m3fn), []
    for top in range(0, rows, height):
        weight = matrix.values[0, top : top + height]
        if not weight.abs().amax().isfinite():
            raise CheckpointError(f"the weights of {module} hold NaN or infinity")
        band = to_fp8(weight)
        assert band.scales is not None
        values[:, top : top + height] = band.values
        scales.append(band.scales)
    return Matrix("fp8", values, torch.cat(scales, 1))
