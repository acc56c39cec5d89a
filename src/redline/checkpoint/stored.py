"""Reads weights from a checkpoint's shards, in the formats in which they are stored."""

import math
import os
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from redline.checkpoint.cuts import Window, cut_matrix
from redline.checkpoint.layout import Layout, Piece, StoredMatrix
from redline.checkpoint.wanted import MatrixSpec, TensorSpec
from redline.kernels.formats import Matrix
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
_MATRIX_TYPES = {  # of the values, and of the scales
    "fp32": (torch.float32, None),
    "bf16": (torch.bfloat16, None),
    "fp8": (torch.float8_e4m3fn, torch.float32),
    "nvfp4": (torch.uint8, torch.float8_e4m3fn),
    "mxfp4": (torch.uint8, torch.float8_e8m0fnu),
}
_E4M3_NAN = 0x7F  # every byte above it is negative
_E8M0_NAN = 0xFF


class StoredWeights:
    """Pieces are read one at a time, so the host holds no more than one, and only what is kept."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout = layout
        self._device = device

    def tensor(self, spec: TensorSpec) -> Tensor:
        name = self._layout.tensor(spec)
        if spec.kept:
            return self._kept(name, spec).to(self._device)
        tensor = self.whole(name)
        if spec.role == "ids" and not 0 <= tensor.min() <= tensor.max() < spec.bound:
            raise CheckpointError(f"tensor {spec.name} holds an id outside 0 to {spec.bound - 1}")
        return tensor.to(self._device)

    def matrix(self, spec: MatrixSpec) -> Matrix:
        stored, whole = self._layout.matrices(spec), Window(range(spec.rows), range(spec.columns))
        if spec.kept is None:
            return self._matrix(stored, whole, whole)
        held = [stored[expert] for expert in spec.kept.experts]
        return cut_matrix(partial(self._matrix, held, whole), stored[0].format, spec.kept)

    def _matrix(self, stored: Sequence[StoredMatrix], whole: Window, part: Window) -> Matrix:
        format = stored[0].format
        value_type, scale_type = _MATRIX_TYPES[format]
        windows = whole.of_values(format), part.of_values(format)
        values = self._stack([matrix.values for matrix in stored], value_type, *windows)
        if scale_type is None:
            return Matrix(format, values)

        pieces = [matrix.scales for matrix in stored if matrix.scales]
        scales = self._stack(pieces, scale_type, whole.of_scales(format), part.of_scales(format))
        if format == "fp8":
            _check_scales(pieces, scales.isfinite() & (scales >= 0))
            return Matrix(format, values, scales)
        if format == "mxfp4":
            _check_scales(pieces, scales.view(torch.uint8) != _E8M0_NAN)
            return Matrix(format, values, scales.view(torch.uint8))

        _check_scales(pieces, scales.view(torch.uint8) < _E4M3_NAN)
        pieces = [matrix.global_scale for matrix in stored if matrix.global_scale]
        written = torch.cat([self._read(piece).float() for piece in pieces])
        divides = torch.tensor([matrix.global_divides for matrix in stored])
        factors = torch.where(divides, 1 / written, written)
        _check_scales(pieces, factors.isfinite() & (factors >= 0))
        return Matrix(format, values, scales, factors.to(self._device))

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

    def _kept(self, name: str, spec: TensorSpec) -> Tensor:
        rows, columns = range(spec.shape[0]), range(math.prod(spec.shape[1:]))
        parts = [Window(rows, span) if spec.axis else Window(span, columns) for span in spec.kept]
        tensors = [self._read_window(Piece(name), Window(rows, columns), part) for part in parts]
        shape = [-1 if axis == spec.axis else size for axis, size in enumerate(spec.shape)]
        return torch.cat(tensors, spec.axis).view(shape)

    def _stack(
        self, pieces: Sequence[Piece], dtype: torch.dtype, whole: Window, part: Window
    ) -> Tensor:
        if len(pieces) == 1:
            return self._read_window(pieces[0], whole, part).to(dtype)[None].to(self._device)
        stack = torch.empty((len(pieces), *map(len, part)), dtype=dtype, device=self._device)
        for slot, piece in zip(stack, pieces, strict=True):
            slot.copy_(self._read_window(piece, whole, part).to(dtype))
        return stack

    def _read(self, piece: Piece) -> Tensor:
        items = range(math.prod(self._layout.tensors[piece.name].shape) // piece.of)
        return self._read_window(piece, Window(range(1), items), Window(range(1), items))[0]

    def _read_window(self, piece: Piece, whole: Window, part: Window) -> Tensor:
        stored = self._layout.tensors[piece.name]
        dtype = _DTYPES[stored.dtype]
        pitch, height = len(whole.columns) * dtype.itemsize, len(part.rows)
        start = stored.offset + piece.number * stored.nbytes // piece.of + part.rows.start * pitch
        data = torch.empty(height, len(part.columns) * dtype.itemsize, dtype=torch.uint8)
        try:
            with stored.path.open("rb") as file:
                if part.columns == whole.columns:
                    file.seek(start)
                    complete = file.readinto(data.view(-1).numpy().data) == data.numel()
                # Parts of rows are mapped: a call for each row would take minutes.
                elif complete := os.fstat(file.fileno()).st_size >= start + height * pitch:
                    mapped = np.memmap(file, np.uint8, "r", start, (height, pitch))
                    left = part.columns.start * dtype.itemsize
                    data.numpy()[:] = mapped[:, left : left + data.shape[1]]
        except OSError as error:
            raise CheckpointError(f"cannot read {stored.path}: {error.strerror}") from None
        if not complete:
            raise CheckpointError(f"{stored.path} was cut short while {piece.name} was being read")
        return data.view(dtype)


def _check_scales(pieces: Sequence[Piece], valid: Tensor) -> None:
    for piece, fine in zip(pieces, valid.view(len(pieces), -1).all(1).tolist(), strict=True):
        if not fine:
            raise CheckpointError(f"tensor {piece.name} holds a negative, infinite or NaN scale")
