"""Takes a rank's rows and columns out of a matrix, together with the scales that they need."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from redline.kernels.formats import Matrix
from redline.spec.layers.weights import Shard
from redline.spec.weight_formats import FORMATS, FormatSpec, WeightFormat


class Region(NamedTuple):
    """A rectangle of a matrix."""

    rows: range
    columns: range

    def in_values(self, format: WeightFormat) -> "Region":
        """The elements of the values tensor that hold these weights."""
        return Region(self.rows, _blocks(self.columns, FORMATS[format].pack_factor))

    def in_scales(self, format: WeightFormat) -> "Region":
        """The elements of the scales tensor that apply to these weights."""
        spec = FORMATS[format]
        return Region(
            _blocks(self.rows, spec.block_rows), _blocks(self.columns, spec.block_columns)
        )

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)


def read_shard(read: Callable[[Region], Matrix], format: WeightFormat, shard: Shard) -> Matrix:
    """Reads each run of the shard's rows, and joins them.

    If the shard does not line up with the format's blocks of scales, it is returned in fp32.
    """
    spec, regions = FORMATS[format], [Region(rows, shard.columns) for rows in shard.rows]
    if not _is_aligned(spec, shard):
        return Matrix("fp32", torch.cat([_dequantized(read, spec, each) for each in regions], 1))
    first, *others = parts = list(map(read, regions))
    if not others:
        return first
    scales = [part.scales for part in parts if part.scales is not None]
    values = join_rows([part.values for part in parts])
    return Matrix(format, values, join_rows(scales) if scales else None, first.global_scales)


def take_shard(matrix: Matrix, shard: Shard) -> Matrix:
    """The shard of a matrix that is already in memory."""
    held, format = matrix.select(slice(shard.experts.start, shard.experts.stop)), matrix.format

    def read(region: Region) -> Matrix:
        values = held.values[:, *region.in_values(format).slices].contiguous()
        if held.scales is None:
            return Matrix(format, values)
        scales = held.scales[:, *region.in_scales(format).slices].contiguous()
        return Matrix(format, values, scales, held.global_scales)

    return read_shard(read, format, shard)


def _is_aligned(spec: FormatSpec, shard: Shard) -> bool:
    """Whether every weight still meets its own scale once the shard's parts are joined."""
    height, width = spec.block_rows, spec.block_columns
    if spec.whole_blocks and (shard.columns.start % width or shard.columns.stop % width):
        return False

    def starts_well(span: range, block: int) -> bool:
        return span.start % block == 0 or len(_blocks(span, block)) == 1

    return (
        starts_well(shard.columns, width)
        and all(starts_well(rows, height) for rows in shard.rows)
        and all(len(rows) % height == 0 for rows in shard.rows[:-1])
    )


def _dequantized(
    read: Callable[[Region], Matrix], spec: FormatSpec, region: Region
) -> torch.Tensor:
    """Reads a region widened to the edges of its blocks, and drops the margin after decoding."""
    rows, columns = region
    top, left = rows.start % spec.block_rows, columns.start % spec.block_columns
    right = -columns.stop % spec.block_columns if spec.whole_blocks else 0
    wide = Region(
        range(rows.start - top, rows.stop), range(columns.start - left, columns.stop + right)
    )
    return read(wide).dequantize()[:, top:, left : left + len(columns)]


def join_rows(parts: list[torch.Tensor]) -> torch.Tensor:
    """The parts are joined as bytes, so that any FP8 type works on any device."""
    return torch.cat([part.view(torch.uint8) for part in parts], 1).view(parts[0].dtype)


def _blocks(span: range, size: int) -> range:
    """The indices of the blocks of `size` that `span` touches."""
    return range(span.start // size, -(-span.stop // size))
