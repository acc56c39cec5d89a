"""Reads weights from a checkpoint's shards, in the formats in which they are stored."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from redline.checkpoint.layout import Layout, Piece
from redline.checkpoint.wanted import MatrixSpec, TensorSpec
from redline.kernels.formats import FP8_BLOCK, MXFP4_GROUP, NVFP4_GROUP, Matrix
from redline.spec.errors import CheckpointError

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.uint8,  # only ever holds packed codes
    "I32": torch.int32,
    "I64": torch.int64,
}
_E4M3_NAN = 0x7F  # every byte above it is negative
_E8M0_NAN = 0xFF


class StoredWeights:
    """Pieces are read one at a time and never mapped, so the host holds no more than one."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout = layout
        self._device = device

    def tensor(self, spec: TensorSpec) -> Tensor:
        tensor = self.whole(self._layout.tensor(spec))
        if spec.role == "ids" and not 0 <= tensor.min() <= tensor.max() < spec.bound:
            raise CheckpointError(f"tensor {spec.name} holds an id outside 0 to {spec.bound - 1}")
        return tensor.to(self._device)

    def matrix(self, spec: MatrixSpec) -> Matrix:
        stored = self._layout.matrices(spec)
        format, rows, columns = stored[0].format, spec.rows, spec.columns
        values = [matrix.values for matrix in stored]
        if format in ("bf16", "fp32"):
            dtype = torch.bfloat16 if format == "bf16" else torch.float32
            return Matrix(format, self._stack(values, dtype, rows, columns))

        pieces = [matrix.scales for matrix in stored if matrix.scales]
        if format == "fp8":
            blocks = math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK)
            scales = self._stack(pieces, torch.float32, *blocks)
            _check_scales(pieces, scales.isfinite() & (scales >= 0))
            return Matrix(format, self._stack(values, torch.float8_e4m3fn, rows, columns), scales)

        codes = self._stack(values, torch.uint8, rows, columns // 2)
        if format == "mxfp4":
            scales = self._stack(pieces, torch.float8_e8m0fnu, rows, columns // MXFP4_GROUP)
            _check_scales(pieces, scales.view(torch.uint8) != _E8M0_NAN)
            return Matrix(format, codes, scales.view(torch.uint8))

        scales = self._stack(pieces, torch.float8_e4m3fn, rows, columns // NVFP4_GROUP)
        _check_scales(pieces, scales.view(torch.uint8) < _E4M3_NAN)
        pieces = [matrix.global_scale for matrix in stored if matrix.global_scale]
        written = torch.cat([self._read(piece).float() for piece in pieces])
        divides = torch.tensor([matrix.global_divides for matrix in stored])
        factors = torch.where(divides, 1 / written, written)
        _check_scales(pieces, factors.isfinite() & (factors >= 0))
        return Matrix(format, codes, scales, factors.to(self._device))

    def cache_scales(self, attention: str) -> tuple[float, float]:
        key, value = map(self._cache_scale, self._layout.cache_scales(attention))
        return key, value

    def whole(self, name: str) -> Tensor:
        """A tensor as it is stored, on the host."""
        return self._read(Piece(name)).view(self._layout.tensors[name].shape)

    def _cache_scale(self, name: str | None) -> float:
        scale = 1.0 if name is None else float(self.whole(name))
        if not 0 < scale < math.inf:
            raise CheckpointError(f"tensor {name} is {scale}, but a cache scale must be positive")
        return scale

    def _stack(self, pieces: Sequence[Piece], dtype: torch.dtype, *shape: int) -> Tensor:
        if len(pieces) == 1:
            return self._read(pieces[0]).to(dtype).view(1, *shape).to(self._device)
        stack = torch.empty((len(pieces), *shape), dtype=dtype, device=self._device)
        for slot, piece in zip(stack, pieces, strict=True):
            slot.copy_(self._read(piece).to(dtype).view(shape))
        return stack

    def _read(self, piece: Piece) -> Tensor:
        stored = self._layout.tensors[piece.name]
        data = torch.empty(stored.nbytes // piece.of, dtype=torch.uint8)
        try:
            with stored.path.open("rb") as file:
                file.seek(stored.offset + piece.number * len(data))
                count = file.readinto(data.numpy().data)
        except OSError as error:
            raise CheckpointError(f"cannot read {stored.path}: {error.strerror}") from None
        if count != len(data):
            raise CheckpointError(f"{stored.path} was cut short while {piece.name} was being read")
        return data.view(_DTYPES[stored.dtype])


def _check_scales(pieces: Sequence[Piece], valid: Tensor) -> None:
    for piece, fine in zip(pieces, valid.view(len(pieces), -1).all(1).tolist(), strict=True):
        if not fine:
            raise CheckpointError(f"tensor {piece.name} holds a negative, infinite or NaN scale")
