"""Takes a rank's rows and columns out of a matrix, without parting values from their scales."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from redline.kernels.formats import FP8_BLOCK, MXFP4_GROUP, NVFP4_GROUP, Matrix
from redline.spec.weight_formats import WeightFormat
from redline.spec.weights import Shard

# The rows and columns that share a scale.
_BLOCKS = {"fp8": (FP8_BLOCK, FP8_BLOCK), "nvfp4": (1, NVFP4_GROUP), "mxfp4": (1, MXFP4_GROUP)}


class Window(NamedTuple):
    rows: range
    columns: range

    def of_values(self, format: WeightFormat) -> "Window":
        return self._in_units(1, 2 if format in ("nvfp4", "mxfp4") else 1)

    def of_scales(self, format: WeightFormat) -> "Window":
        return self._in_units(*_BLOCKS[format])

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)

    def _in_units(self, height: int, width: int) -> "Window":
        return Window(_units(self.rows, height), _units(self.columns, width))


def cut_matrix(read: Callable[[Window], Matrix], format: WeightFormat, cut: Shard) -> Matrix:
    """A cut that goes through blocks of scales is decoded, and stays unquantized."""
    windows = [Window(rows, cut.columns) for rows in cut.rows]
    if not _keeps_blocks(format, cut):
        return Matrix("fp32", torch.cat([_decoded(read, format, each) for each in windows], 1))
    first, *others = parts = list(map(read, windows))
    if not others:
        return first
    scales = [part.scales for part in parts if part.scales is not None]
    values = _stacked([part.values for part in parts])
    return Matrix(format, values, _stacked(scales) if scales else None, first.global_scales)


def cut_whole(matrix: Matrix, cut: Shard) -> Matrix:
    """For a matrix that is in memory already."""
    held, format = matrix.select(slice(cut.experts.start, cut.experts.stop)), matrix.format

    def read(window: Window) -> Matrix:
        values = held.values[:, *window.of_values(format).slices].contiguous()
        if held.scales is None:
            return Matrix(format, values)
        scales = held.scales[:, *window.of_scales(format).slices].contiguous()
        return Matrix(format, values, scales, held.global_scales)

    return cut_matrix(read, format, cut)


def _keeps_blocks(format: WeightFormat, cut: Shard) -> bool:
    height, width = _BLOCKS.get(format, (1, 1))
    if format != "fp8":
        return cut.columns.start % width == cut.columns.stop % width == 0

    def starts_well(span: range, block: int) -> bool:
        return span.start % block == 0 or len(_units(span, block)) == 1

    return (
        starts_well(cut.columns, width)
        and all(starts_well(rows, height) for rows in cut.rows)
        and all(len(rows) % height == 0 for rows in cut.rows[:-1])
    )


def _decoded(read: Callable[[Window], Matrix], format: WeightFormat, part: Window) -> torch.Tensor:
    (height, width), (rows, columns) = _BLOCKS[format], part
    top, left = rows.start % height, columns.start % width
    right = 0 if format == "fp8" else -columns.stop % width
    wide = Window(
        range(rows.start - top, rows.stop), range(columns.start - left, columns.stop + right)
    )
    return read(wide).dequantize()[:, top:, left : left + len(columns)]


def _stacked(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([part.view(torch.uint8) for part in parts], 1).view(parts[0].dtype)


def _units(span: range, size: int) -> range:
    return range(span.start // size, -(-span.stop // size))
