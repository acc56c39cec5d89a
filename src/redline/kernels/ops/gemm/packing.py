"""Repack weights, once at load, into the order in which gemm.cu reads them.

A matrix is cut into tiles of 16 rows, and each tile is stored as consecutive pieces of 32
columns. A piece holds two tensor-core operands (`mma` in ptx.cuh gives their lane order):

    bf16   1024 bytes  [row // 8, column // 8, row % 8, column % 8]
    fp8     512 bytes  [row // 8, operand, lane] words, each two registers' worth
    nvfp4   288 bytes  [lane, operand] words, then scale bytes [row % 8, row // 8, operand]
    mxfp4   272 bytes  [lane, operand] words, then scale bytes [row % 8, row // 8]
    int4    256 bytes  [lane, operand] words, then an equal share of its group's 32 scale bytes

Per-channel FP8 has the pieces of fp8. An INT4 group has 16 bits for each [row % 8, row // 8]: the
zero point, and then the last five exponent bits and the mantissa of a bf16 scale.

bf16 and FP8 thus lie in blocks of eight rows by 16 bytes, which both ldmatrix and wgmma can read.
The bits of a 4-bit word are arranged so that shifts and masks turn them into bf16 (weights.cuh).
A gated tile has gate rows on top and the same up rows below. One layout serves every tile choice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from redline.kernels.formats import FP8_BLOCK, Matrix, pack_nibbles
from redline.spec.errors import CheckpointError
from redline.spec.weight_formats import INT4_FORMATS, WeightFormat, takes_fp8_inputs

# The order is that of the enum in weights.cuh.
PIECE_BYTES: dict[WeightFormat, int] = {"bf16": 1024, "fp8": 512, "nvfp4": 288, "mxfp4": 272}
PIECE_BYTES |= {"fp8_channel": 512, "int4_g32": 288, "int4_g64": 272, "int4_g128": 264}
_WEIGHTS_AT_ONCE = 2**26  # bounds the temporary memory
_FP8_GAIN = 2.0**120  # the kernel decodes an e4m3 number this many times too small
_FP4_GAIN = 2.0**8  # and a scaled e2m1 number this many times too small
_LEAST_INT4_SCALE = 2.0**-31  # five exponent bits reach from this up to 2


@dataclass(frozen=True, eq=False)
class Tiled:
    """Weights in the GPU's layout, which the module's docstring describes."""

    format: WeightFormat
    pieces: Tensor  # uint8 [experts, tiles, K / 32, PIECE_BYTES]
    # One scale for the top and one for the bottom eight rows of each tile. The shape is [experts,
    # tiles, ⌈K / 128⌉, 2] in bf16 for fp8, and [experts, tiles, 2] in fp32 for the 4-bit formats.
    # Per-channel FP8 has one for each row instead: [experts, tiles, row % 8, row // 8] in fp32.
    scales: Tensor | None
    outputs: int
    gated: bool
    limit: float | None = None  # the SwiGLU clamp; see `Kernels.pack`

    @property
    def experts(self) -> int:
        return self.pieces.shape[0]

    @property
    def tiles(self) -> int:
        return self.pieces.shape[1]

    @property
    def k(self) -> int:
        return self.pieces.shape[2] * 32

    @property
    def takes_fp8(self) -> bool:
        return takes_fp8_inputs(self.format, self.k)

    @property
    def nbytes(self) -> int:
        return self.pieces.nbytes + (0 if self.scales is None else self.scales.nbytes)


def pack(parts: Sequence[Matrix], gated: bool, device: torch.device) -> Tiled:
    experts, _, k = parts[0].shape
    heights = [part.shape[1] for part in parts]
    # In these formats half a tile has a scale of its part, so its rows must come from one part.
    scaled = parts[0].format in ("fp8", "nvfp4", "mxfp4")
    if k % 64 or (scaled and any(height % 32 for height in heights[:-1])):
        raise CheckpointError(
            f"the GPU kernels need layer widths that are multiples of 64, but this model has a "
            f"matrix of {heights[0]} by {k}; serve it with --device cpu"
        )
    weight_format: WeightFormat = "bf16" if parts[0].format == "fp32" else parts[0].format
    order = _row_order(sum(heights), gated).to(device)
    shape = experts, len(order) // 16, k // 32, PIECE_BYTES[weight_format]
    pieces = torch.empty(shape, dtype=torch.uint8, device=device)
    scales = []
    at_once = max(1, _WEIGHTS_AT_ONCE // (len(order) * k))
    for first in range(0, experts, at_once):
        chosen = slice(first, first + at_once)
        pieces[chosen], tile_scales = _PACKERS[weight_format](
            [part.select(chosen).to(device) for part in parts], order
        )
        if tile_scales is not None:
            scales.append(tile_scales)
    outputs = heights[0] if gated else sum(heights)
    return Tiled(weight_format, pieces, torch.cat(scales) if scales else None, outputs, gated)


def _row_order(rows: int, gated: bool) -> Tensor:
    """The source of each packed row; padding repeats the last one.

    Within a pair of tiles, a lane ends up with rows 2t and 2t + 1 of each half of each tile.
    This order makes those adjacent outputs.
    """
    if gated:
        order = torch.arange(rows).view(2, -1, 4, 2, 2).permute(1, 3, 0, 2, 4)
    else:
        order = torch.arange(-(-rows // 32) * 32).view(-1, 4, 2, 2, 2).permute(0, 2, 3, 1, 4)
    return order.flatten().clamp(max=rows - 1)


def _ordered(parts: list[Tensor], order: Tensor) -> Tensor:
    """Joins and reorders the parts' rows, as [experts, tiles, top or bottom, 8 rows, ...]."""
    return torch.cat(parts, 1).index_select(1, order).unflatten(1, (-1, 2, 8))


def _operands(pairs: Tensor) -> Tensor:
    """Rearranges `_ordered` column pairs as [experts, tiles, pieces, lane, operand, register]."""
    split = pairs.unflatten(-1, (-1, 2, 2, 4))  # piece, operand, left or right, t
    return split.permute(0, 1, 4, 3, 7, 5, 6, 2).flatten(6).flatten(3, 4)


def _bytes(words: Tensor) -> Tensor:
    return words.flatten(3).contiguous().view(torch.uint8)


def _pack_bf16(parts: list[Matrix], order: Tensor) -> tuple[Tensor, Tensor | None]:
    pairs = [part.values.bfloat16().contiguous().view(torch.int32) for part in parts]
    split = _ordered(pairs, order).unflatten(-1, (-1, 4, 4))  # piece, block, pair
    return _bytes(split.permute(0, 1, 4, 2, 5, 3, 6)), None


def _pack_e4m3(parts: list[Matrix], order: Tensor) -> Tensor:
    pairs = [part.values.contiguous().view(torch.int16) for part in parts]
    split = _ordered(pairs, order).unflatten(-1, (-1, 2, 2, 4))  # piece, operand, left or right, t
    return _bytes(split.permute(0, 1, 4, 2, 5, 3, 7, 6))


def _pack_fp8(parts: list[Matrix], order: Tensor) -> tuple[Tensor, Tensor | None]:
    rows = [
        part.scales.repeat_interleave(FP8_BLOCK, 1)[:, : part.shape[1]]
        for part in parts
        if part.scales is not None
    ]
    scales = (_ordered(rows, order)[:, :, :, 0].transpose(2, 3) * _FP8_GAIN).bfloat16()
    if not scales.isfinite().all():
        raise CheckpointError("an FP8 block scale is NaN or above 255, which no real model has")
    return _pack_e4m3(parts, order), scales.contiguous()


def _pack_fp8_channel(parts: list[Matrix], order: Tensor) -> tuple[Tensor, Tensor | None]:
    scales = _ordered([part.scales for part in parts if part.scales is not None], order)
    return _pack_e4m3(parts, order), scales[..., 0].transpose(2, 3).contiguous()


def _pack_e2m1(codes: Tensor) -> Tensor:
    a, b, c, d = torch.stack([_operands(codes & 15), _operands(codes >> 4)], -1).unbind(-2)
    c_sign = (c & 8).flip(-1)  # the kernel's bit rotation moves it into the other half
    low = a << 6 | c_sign << 2 | (b & 7) << 2 | d & 3
    high = (a & 8) << 4 | (c & 7) << 4 | b & 8 | d & 4 | (d & 8) >> 2 | (a & 4) >> 2
    return _bytes(torch.stack([low, high], -1))


def _pack_nvfp4(parts: list[Matrix], order: Tensor) -> tuple[Tensor, Tensor | None]:
    codes = _ordered([part.values for part in parts], order)
    e4m3 = _ordered([p.scales.view(torch.uint8) for p in parts if p.scales is not None], order)
    # A scale is stored with five exponent bits, which makes every nonzero e4m3 number normal.
    # Zero is not among them, so such a group's codes are cleared instead.
    scales = e4m3.view(torch.float8_e4m3fn).bfloat16() * 2.0**118
    codes = (codes.unflatten(-1, (-1, 8)) * (scales != 0)[..., None]).flatten(-2)
    scale_bytes = (scales.view(torch.int16) >> 4 & 0xFF).to(torch.uint8)
    scale_bytes = scale_bytes.unflatten(-1, (-1, 2)).permute(0, 1, 4, 3, 2, 5).flatten(3)

    rows = [
        part.global_scales[:, None].expand(-1, part.shape[1])
        for part in parts
        if part.global_scales is not None
    ]
    pieces = torch.cat([_pack_e2m1(codes), scale_bytes], -1)
    return pieces, (_ordered(rows, order)[..., 0] * _FP4_GAIN).contiguous()


def _pack_mxfp4(parts: list[Matrix], order: Tensor) -> tuple[Tensor, Tensor | None]:
    # A scale is stored as a bf16 exponent, with the largest of its matrix at 2^118.
    exponents = [part.scales.short() for part in parts if part.scales is not None]
    largest = [each.amax((1, 2), keepdim=True).expand(-1, each.shape[1], 1) for each in exponents]
    tops = _ordered(largest, order)
    fields = (_ordered(exponents, order) - tops + 127 + 118).clamp(min=0).to(torch.uint8)
    codes = _pack_e2m1(_ordered([part.values for part in parts], order))
    pieces = torch.cat([codes, fields.permute(0, 1, 4, 3, 2).flatten(3)], -1)
    return pieces, ((tops[..., 0, 0] - 127.0).exp2() * _FP4_GAIN).contiguous()


def _pack_int4(parts: list[Matrix], order: Tensor) -> tuple[Tensor, Tensor | None]:
    codes = _ordered([part.values for part in parts], order)
    scales = _ordered([part.scales for part in parts if part.scales is not None], order).bfloat16()
    zeros = _ordered([part.zero_points for part in parts if part.zero_points is not None], order)
    # A power of two, which changes no rounding, brings an expert's largest scale just below 1.
    _, exponents = scales.abs().amax((1, 2, 3, 4), keepdim=True).float().frexp()
    factors = torch.ones_like(exponents, dtype=torch.float32).ldexp(exponents.clamp(-100, 100))
    sizes = (scales.abs() / factors).bfloat16()
    # A scale is stored without a sign, so a negative one mirrors its codes and its zero point. A
    # scale that is too small to store clears them.
    mirror, keep = (scales < 0).to(torch.uint8) * 0xFF, sizes >= _LEAST_INT4_SCALE
    codes = (codes.unflatten(-1, (scales.shape[-1], -1)) ^ mirror[..., None]) * keep[..., None]
    groups = ((zeros ^ mirror) & 15) * keep
    groups = groups.short() << 12 | sizes.view(torch.int16) & 0x0FFF

    codes = codes.flatten(-2)
    words = _bytes(pack_nibbles(torch.cat([_operands(codes & 15), _operands(codes >> 4)], -1)))
    tails = _bytes(groups.permute(0, 1, 4, 3, 2)).view(*words.shape[:3], -1)
    return torch.cat([words, tails], -1), factors.view(-1, 1, 1).repeat(1, words.shape[1], 2)


_PACKERS = {"bf16": _pack_bf16, "fp8": _pack_fp8, "nvfp4": _pack_nvfp4, "mxfp4": _pack_mxfp4}
_PACKERS |= {"fp8_channel": _pack_fp8_channel} | dict.fromkeys(INT4_FORMATS.values(), _pack_int4)
