"""Weight matrices in their standard formats, before a device repacks them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from redline.spec.weight_formats import FORMATS, WeightFormat
from redline.spec.weights import Groups

FP8_BLOCK = FORMATS["fp8"].block_columns
NVFP4_GROUP, MXFP4_GROUP = FORMATS["nvfp4"].block_columns, FORMATS["mxfp4"].block_columns
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bit 3 of a code is its sign


@dataclass(frozen=True)
class Matrix:
    """E stacked matrices of N rows and K columns. A dense layer has E = 1.

    | format     | values            | scales                        | global_scales |
    | fp32, bf16 | [E, N, K]         |                               |               |
    | fp8        | e4m3 [E, N, K]    | fp32 [E, ⌈N / 128⌉, ⌈K / 128⌉] |               |
    | nvfp4      | uint8 [E, N, K/2] | e4m3 [E, N, K / 16]           | fp32 [E]      |
    | mxfp4      | uint8 [E, N, K/2] | uint8 [E, N, K / 32]          |               |

    Every scale multiplies; MXFP4's is 2^(byte - 127). The even column is in the low nibble.
    """

    format: WeightFormat
    values: Tensor
    scales: Tensor | None = None
    global_scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        count, rows, columns = self.values.shape
        return count, rows, columns * 2 if self.format in ("nvfp4", "mxfp4") else columns

    def select(self, experts: slice) -> "Matrix":
        scales, global_scales = (
            None if t is None else t[experts] for t in (self.scales, self.global_scales)
        )
        return Matrix(self.format, self.values[experts], scales, global_scales)

    def to(self, device: torch.device) -> "Matrix":
        scales, global_scales = (
            None if t is None else t.to(device) for t in (self.scales, self.global_scales)
        )
        return Matrix(self.format, self.values.to(device), scales, global_scales)

    def grouped(self, groups: Groups) -> "Matrix":
        """One matrix as a stack. It becomes fp32 where the cut would cross its scales' blocks."""
        whole = groups == Groups(groups.number)
        aligned = self.format != "fp8" or self.shape[1] // groups.number % FP8_BLOCK == 0
        source = self
        if self.scales is not None and not (whole and aligned):
            source = Matrix("fp32", self.dequantize())
        values = source.values[0].unflatten(0, (groups.number, -1))[:, groups.rows]
        scales, factors = source.scales, source.global_scales
        return Matrix(
            source.format,
            (values.transpose(1, 2) if groups.transposed else values).contiguous(),
            None if scales is None else scales[0].unflatten(0, (groups.number, -1)),
            None if factors is None else factors.repeat(groups.number),
        )

    def dequantize(self) -> Tensor:
        """fp32 [E, N, K]. No step does this."""
        _, rows, columns = self.shape
        if self.scales is None:
            return self.values.float()
        if self.format == "fp8":
            scales = self.scales.repeat_interleave(FP8_BLOCK, 1).repeat_interleave(FP8_BLOCK, 2)
            return self.values.float() * scales[:, :rows, :columns]
        magnitudes = torch.tensor(E2M1_VALUES, device=self.values.device)
        values = torch.cat([magnitudes, -magnitudes])[unpack_nibbles(self.values).int()]
        if self.global_scales is None:
            return values * (self.scales - 127.0).exp2().repeat_interleave(MXFP4_GROUP, 2)
        scales = self.scales.float() * self.global_scales[:, None, None]
        return values * scales.repeat_interleave(NVFP4_GROUP, 2)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
