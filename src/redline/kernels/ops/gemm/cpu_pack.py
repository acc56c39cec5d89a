"""The CPU's weight layout: panels of PANEL outputs, each stored along K in its own format.

A word holds one output's weights for consecutive k, and a panel interleaves its outputs' words,
so one vector load serves every output. Panels come in pairs: neighbouring outputs or, in a
gated matrix, the gate and up rows of the same outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from redline.kernels.formats import NVFP4_GROUP, Matrix
from redline.kernels.jit.simd import LANES
from redline.spec.weight_formats import FORMATS, WeightFormat, takes_fp8_inputs

PANEL = 2 * LANES
GROUP = NVFP4_GROUP  # K is padded with zeros to a multiple of this, in every format
DECODE_AHEAD = 8  # columns that a kernel reads, and ignores, past the end of a quantized panel
WEIGHT_BITS: dict[str, int] = {name: spec.bits for name, spec in FORMATS.items()}
# Small floats are decoded through fp16, so their words are as wide as that.
WORD_BITS: dict[str, int] = {
    name: 16 if spec.is_quantized and not spec.is_integer else 32 for name, spec in FORMATS.items()
}


@dataclass(frozen=True)
class Panels:
    """Weights in the CPU's layout, which the module's docstring describes."""

    format: WeightFormat
    gated: bool
    outputs: int
    inputs: int
    values: Tensor  # [experts, pairs, 2, words, PANEL]
    # [experts, pairs, 2, blocks along K, PANEL], in fp32 or bytes. An INT4 scale has its zero point
    # in its lowest four bits, which a scale that was stored in 16 bits leaves free.
    scales: Tensor | None
    global_scales: Tensor | None  # [experts, pairs, 2, 1, PANEL]
    limit: float  # the SwiGLU clamp; see `Kernels.pack`

    @property
    def takes_fp8(self) -> bool:
        return takes_fp8_inputs(self.format, self.inputs)

    @property
    def nbytes(self) -> int:
        tensors = (self.values, self.scales, self.global_scales)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def pack(parts: Sequence[Matrix], gated: bool, limit: float) -> Panels:
    form, (experts, rows, inputs) = parts[0].format, parts[0].shape
    if any((part.format, *part.shape[::2]) != (form, experts, inputs) for part in parts):
        found = [(part.format, part.shape) for part in parts]
        raise ValueError(f"parts must share a format, an expert count and a width: {found}")
    if gated and [part.shape[1] for part in parts] != [rows, rows]:
        raise ValueError("a gated matrix needs a gate and an up part of one shape")
    parts = [part.to(torch.device("cpu")) for part in parts]
    columns = zip(*(_per_output(part) for part in parts), strict=True)
    values, *scales = (_interleave(tensors, gated) for tensors in columns)
    outputs = rows if gated else sum(part.shape[1] for part in parts)
    block_scales, global_scales = (*scales, None, None)[:2]
    return Panels(form, gated, outputs, inputs, values, block_scales, global_scales, limit)


def _per_output(part: Matrix) -> list[Tensor]:
    """A part's words, followed by any scales. Each tensor is [experts, outputs, n]."""
    _, rows, inputs = part.shape
    data = part.values.contiguous().view(torch.uint8)
    if data.shape[2] * 8 != inputs * WEIGHT_BITS[part.format]:
        raise ValueError(f"{part.format} weights cannot be stored as {part.values.dtype}")
    if missing := -inputs % GROUP * WEIGHT_BITS[part.format] // 8:
        data = torch.nn.functional.pad(data, (0, missing))
    words = data.view(torch.int32 if WORD_BITS[part.format] == 32 else torch.int16)
    if part.scales is None:
        return [words]
    if part.format == "mxfp4":
        return [words, part.scales]
    if part.zero_points is not None:
        return [words, part.scales.view(torch.int32) & ~15 | part.zero_points]
    if part.global_scales is None:
        scales = part.scales.float().repeat_interleave(FORMATS[part.format].block_rows, 1)[:, :rows]
        return [words, _carry_nan(data, scales)]
    codes = part.scales.view(torch.uint8)
    return [words, codes, _carry_nan(codes, part.global_scales.float()[:, None, None])]


def _carry_nan(codes: Tensor, scales: Tensor) -> Tensor:
    """The kernels read e4m3's NaN as a number, so an output that has one gets a NaN scale."""
    return torch.where((codes & 0x7F).amax(2, keepdim=True) == 0x7F, torch.nan, scales)


def _interleave(parts: Sequence[Tensor], gated: bool) -> Tensor:
    experts, _, length = parts[0].shape
    if gated:
        sides = [_split_rows(part, PANEL) for part in parts]
    else:
        pairs = _split_rows(torch.cat(list(parts), 1) if len(parts) > 1 else parts[0], 2 * PANEL)
        sides = list(pairs.split(PANEL, 2))
    packed = _allocate((experts, sides[0].shape[1], 2, length, PANEL), parts[0].dtype)
    for index, side in enumerate(sides):
        packed[:, :, index] = side.transpose(2, 3)
    return packed


def _split_rows(x: Tensor, size: int) -> Tensor:
    if missing := -x.shape[1] % size:
        x = torch.nn.functional.pad(x, (0, 0, 0, missing))
    return x.unflatten(1, (-1, size))


def _allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates through NumPy, which asks for huge pages. Weights stream faster from those."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + 64 + DECODE_AHEAD * PANEL, np.uint8)
    start = -memory.ctypes.data % 64
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)
