"""Takes a rank's rows and columns out of a matrix, together with the scales that they need."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from redline.kernels.formats import Matrix
from redline.spec.layers.weights import Shard
from redline.spec.weight_formats import FORMATS, FormatSpec, WeightFormat, for_columns


class Region(NamedTuple):
    """A rectangle of a matrix."""

    rows: range
    columns: range

    def in_values(self, format: WeightFormat) -> "Region":
        """The elements of the values tensor that hold these weights."""
        return self.in_blocks(1, FORMATS[format].pack_factor)

    def in_scales(self, format: WeightFormat) -> "Region":
        """The elements of the scales tensor that apply to these weights."""
        return self.in_blocks(FORMATS[format].block_rows, FORMATS[format].block_columns)

    def in_blocks(self, rows: int, columns: int) -> "Region":
        """The blocks of this size that the region touches."""
        return Region(_blocks(self.rows, rows), _blocks(self.columns, columns))

    def widened(self, rows: int, columns: int, whole: "Region") -> "Region":
        """The region out to the edges of its blocks of this size, or to those of `whole`."""
        spans = zip(self.in_blocks(rows, columns), (rows, columns), whole, strict=True)
        return Region(*(range(b.start * n, min(b.stop * n, end.stop)) for b, n, end in spans))

    def within(self, outer: "Region") -> "Region":
        """The same region, counted from the corner of `outer`."""
        spans = zip(self, outer, strict=True)
        return Region(*(range(a.start - b.start, a.stop - b.start) for a, b in spans))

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

    def joined(tensors: list[torch.Tensor | None]) -> torch.Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return join_rows(present) if present else None

    return replace(
        first,
        values=join_rows([part.values for part in parts]),
        scales=joined([part.scales for part in parts]),
        zero_points=joined([part.zero_points for part in parts]),
    )


def take_shard(matrix: Matrix, shard: Shard) -> Matrix:
    """The shard of a matrix that is already in memory."""
    format = for_columns(matrix.format, shard.columns)
    held = matrix.select(slice(shard.experts.start, shard.experts.stop)).regrouped(format)

    def read(region: Region) -> Matrix:
        values = held.values[:, *region.in_values(format).slices].contiguous()
        rows, columns = region.in_scales(format).slices
        return held.map_blocks(values, lambda blocks: blocks[:, rows, columns].contiguous())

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
    """FP8 parts are joined as bytes, so that any such type works on any device."""
    if parts[0].itemsize > 1:
        return torch.cat(parts, 1)
    return torch.cat([part.view(torch.uint8) for part in parts], 1).view(parts[0].dtype)


def _blocks(span: range, size: int) -> range:
    """The indices of the blocks of `size` that `span` touches."""
    return range(span.start // size, -(-span.stop // size))
