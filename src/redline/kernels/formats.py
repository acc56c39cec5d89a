"""Weight matrices as checkpoints store them, before a device repacks them for its GEMM."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from redline.spec.layers.weights import Groups
from redline.spec.weight_formats import FORMATS, INT4_FORMATS, WeightFormat

FP8_BLOCK = FORMATS["fp8"].block_columns
NVFP4_GROUP, MXFP4_GROUP = FORMATS["nvfp4"].block_columns, FORMATS["mxfp4"].block_columns
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bit 3 of a 4-bit code is its sign


@dataclass(frozen=True)
class Matrix:
    """E stacked matrices of N rows and K columns: a layer's experts, or a dense layer with E = 1.

    Checkpoints and dummy weights produce it, and `Kernels.pack` consumes it. Its format's row in
    `FORMATS` gives the tensors' types and shapes, except that E8M0 scales are held as uint8, and
    INT4's as fp32. Every scale multiplies, and an E8M0 byte stands for 2^(byte - 127). Where two
    weights share a byte, the even column is in the low nibble.
    """

    format: WeightFormat
    values: Tensor  # [E, N, K / pack_factor]
    scales: Tensor | None = None  # [E, ⌈N / block_rows⌉, ⌈K / block_columns⌉]
    global_scales: Tensor | None = None  # fp32 [E]
    zero_points: Tensor | None = None  # only in INT4: uint8, one for each scale

    @property
    def shape(self) -> tuple[int, int, int]:
        count, rows, columns = self.values.shape
        return count, rows, columns * FORMATS[self.format].pack_factor

    def select(self, experts: slice) -> "Matrix":
        return self._map(lambda tensor: tensor[experts])

    def to(self, device: torch.device) -> "Matrix":
        return self._map(lambda tensor: tensor.to(device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        others = self.scales, self.global_scales, self.zero_points
        changed = (None if tensor is None else change(tensor) for tensor in others)
        return Matrix(self.format, change(self.values), *changed)

    def map_blocks(self, values: Tensor, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """The matrix with these `values`, and with `change` applied to scales and zero points."""
        scales, zero_points = (
            None if tensor is None else change(tensor) for tensor in (self.scales, self.zero_points)
        )
        return Matrix(self.format, values, scales, self.global_scales, zero_points)

    def regrouped(self, format: WeightFormat) -> "Matrix":
        """The same INT4 weights in a format with smaller groups."""
        if format == self.format:
            return self
        times = FORMATS[self.format].block_columns // FORMATS[format].block_columns
        finer = self.map_blocks(self.values, lambda blocks: blocks.repeat_interleave(times, 2))
        return replace(finer, format=format)

    def grouped(self, groups: Groups) -> "Matrix":
        """Divides one matrix's rows into a stack of matrices, such as one for each head.

        The result is fp32 unless the groups are whole, untransposed and aligned with the scales.
        """
        whole = groups == Groups(groups.number)
        aligned = self.shape[1] // groups.number % FORMATS[self.format].block_rows == 0
        source = self
        if self.scales is not None and not (whole and aligned):
            source = Matrix("fp32", self.dequantize())
        values = source.values[0].unflatten(0, (groups.number, -1))[:, groups.rows]
        stack = source.map_blocks(
            (values.transpose(1, 2) if groups.transposed else values).contiguous(),
            lambda blocks: blocks[0].unflatten(0, (groups.number, -1)),
        )
        if (factors := source.global_scales) is None:
            return stack
        return replace(stack, global_scales=factors.repeat(groups.number))

    def dequantize(self) -> Tensor:
        """The weights in fp32 [E, N, K], for loading and for tests. No forward pass calls this."""
        spec, (_, rows, columns) = FORMATS[self.format], self.shape
        values = _DECODERS.get(self.format, Tensor.float)(self.values)
        if self.scales is None:
            return values
        is_e8m0 = spec.scale_dtypes[0] == "F8_E8M0"
        scales = (self.scales - 127.0).exp2() if is_e8m0 else self.scales.float()
        if self.global_scales is not None:
            scales = scales * self.global_scales[:, None, None]

        def per_weight(blocks: Tensor) -> Tensor:
            blocks = blocks.repeat_interleave(spec.block_rows, 1)[:, :rows]
            return blocks.repeat_interleave(min(spec.block_columns, columns), 2)[:, :, :columns]

        if self.zero_points is not None:
            values = values - per_weight(self.zero_points)
        return values * per_weight(scales)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _decode_e2m1(packed: Tensor) -> Tensor:
    magnitudes = torch.tensor(E2M1_VALUES, device=packed.device)
    return torch.cat([magnitudes, -magnitudes])[unpack_nibbles(packed).int()]


# The formats whose values torch cannot convert to fp32 by itself.
_DECODERS: dict[WeightFormat, Callable[[Tensor], Tensor]] = {
    "nvfp4": _decode_e2m1,
    "mxfp4": _decode_e2m1,
    **dict.fromkeys(INT4_FORMATS.values(), lambda packed: unpack_nibbles(packed).float()),
}
