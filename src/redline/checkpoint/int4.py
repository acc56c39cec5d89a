"""Reads INT4 modules in the layouts of compressed-tensors, GPTQ and AWQ, and gives a `Matrix`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from redline.checkpoint.slicing import Region, take_shard
from redline.checkpoint.weight_index import StoredMatrix, TensorPart
from redline.kernels.formats import Matrix, unpack_nibbles
from redline.spec.layers.weights import Shard
from redline.spec.weight_formats import FORMATS, GPTQ

# It takes the tensors' parts, a type, the size of a part and the region to read of each.
ReadStack = Callable[[Sequence[TensorPart], torch.dtype, Region, Region], Tensor]

_WORD = 8  # codes in an int32
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its rows
_SYMMETRIC_ZERO_POINT = 8


def read_int4(
    read: ReadStack, stored: Sequence[StoredMatrix], whole: Region, gptq_v2: bool, region: Region
) -> Matrix:
    """Reads `region` of each matrix. `whole` gives their full size.

    The words and groups that the region cuts are read whole, and the margin is dropped afterwards.
    """
    format, layout = stored[0].format, stored[0].layout
    assert layout is not None
    group = FORMATS[format].block_columns
    wide = region.widened(_WORD, group, whole)

    def blocks(parts: list[TensorPart | None], dtype: torch.dtype, *size: int) -> Tensor:
        """Reads tensors that have an element for each block of this size, with N before K."""
        both = (Region(*layout.stored(*each.in_blocks(*size))) for each in (whole, wide))
        stack = read([part for part in parts if part], dtype, *both)
        return stack.mT if layout.transposed else stack

    words = blocks([each.values for each in stored], torch.int32, *layout.word)
    values = _from_awq(words) if layout.interleaved else _bytes(words).flatten(2)
    scales = blocks([each.scales for each in stored], torch.float32, 1, group).contiguous()
    if stored[0].zero_points:
        words = blocks([each.zero_points for each in stored], torch.int32, _WORD, group)
        if layout == GPTQ and not gptq_v2:
            # GPTQ's first format subtracts one from every zero point. GPTQModel does so on whole
            # words, where a zero borrows from the next nibble, so whole words are restored.
            words = words + 0x11111111
        nibbles = unpack_nibbles(_bytes(words))
        zero_points = _as_rows(nibbles[..., _AWQ_NIBBLES] if layout.interleaved else nibbles)
    else:
        zero_points = torch.full_like(scales, _SYMMETRIC_ZERO_POINT, dtype=torch.uint8)
    rows, columns = region.within(wide)
    matrix = Matrix(format, values, scales, zero_points=zero_points)
    return take_shard(matrix, Shard(range(len(stored)), (rows,), columns))


def _bytes(words: Tensor) -> Tensor:
    """Adds an axis for each word's four bytes."""
    return words.contiguous().view(-1).view(torch.uint8).view(*words.shape, 4)


def _as_rows(packed: Tensor) -> Tensor:
    """[experts, N / 8, columns, 8 rows] becomes [experts, N, columns]."""
    return packed.transpose(2, 3).flatten(1, 2)


def _from_awq(words: Tensor) -> Tensor:
    """A byte of AWQ has two rows of one column, and a byte of the result two columns of one row."""
    data = _bytes(words)
    even, odd = data[:, :, 0::2], data[:, :, 1::2]
    pairs = torch.stack([even & 0x0F | odd << 4, even >> 4 | odd & 0xF0], -1).flatten(3)
    return _as_rows(pairs[..., _AWQ_NIBBLES])
