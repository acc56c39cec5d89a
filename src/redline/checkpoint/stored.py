"""Reads weights from a checkpoint's shards, in the formats in which they are stored."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import groupby, product

import numpy as np
import torch
from torch import Tensor

from redline.checkpoint.cuts import Window, cut_matrix
from redline.checkpoint.weight_index import Piece, StoredMatrix, WeightIndex
from redline.kernels.formats import Matrix
from redline.spec.errors import CheckpointError
from redline.spec.weight_formats import WeightFormat
from redline.spec.weights import MatrixSpec, TensorSpec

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
_HOST = torch.device("cpu")
_ONE_VALUE = Window(range(1), range(1))
# Readers mostly wait for the disk, so their number does not follow the cores.
_READERS, _BAND_BYTES = 8, 4 * 2**20


class StoredWeights:
    """Threads read only what is kept, in bands. The host holds at most two bands for each."""

    def __init__(self, layout: WeightIndex, device: torch.device) -> None:
        self._layout = layout
        self._device = device

    def tensor(self, spec: TensorSpec) -> Tensor:
        tensor = self._tensor(self._layout.tensor(spec), self._device, spec.shard, spec.axis)
        if spec.role == "ids" and not 0 <= tensor.min() <= tensor.max() < spec.bound:
            raise CheckpointError(f"tensor {spec.name} holds an id outside 0 to {spec.bound - 1}")
        # A NaN in a router's bias would only skew routing, unseen. One in an embedding's row fails
        # just the requests that use its token, and unused rows may hold anything.
        if spec.role != "embedding" and tensor.isnan().any():
            raise CheckpointError(f"tensor {spec.name} holds NaN")
        return tensor

    def format_of(self, spec: MatrixSpec) -> WeightFormat:
        return self._layout.matrices(spec)[0].format

    def matrix(self, spec: MatrixSpec) -> Matrix:
        stored, whole = self._layout.matrices(spec), Window(range(spec.rows), range(spec.columns))
        if spec.shard is None:
            return self._matrix(stored, whole, whole)
        held = [stored[expert] for expert in spec.shard.experts]
        return cut_matrix(partial(self._matrix, held, whole), stored[0].format, spec.shard)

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
            _refuse_fp8_nan([matrix.values for matrix in stored], values)
            _check_scales(pieces, scales.isfinite() & (scales >= 0))
            return Matrix(format, values, scales)
        if format == "mxfp4":
            _check_scales(pieces, scales.view(torch.uint8) != _E8M0_NAN)
            return Matrix(format, values, scales.view(torch.uint8))

        _check_scales(pieces, scales.view(torch.uint8) < _E4M3_NAN)
        pieces = [matrix.global_scale for matrix in stored if matrix.global_scale]
        written = self._stack(pieces, torch.float32, _ONE_VALUE, _ONE_VALUE, _HOST).flatten()
        divides = torch.tensor([matrix.global_divides for matrix in stored])
        factors = torch.where(divides, 1 / written, written)
        _check_scales(pieces, factors.isfinite() & (factors >= 0))
        return Matrix(format, values, scales, factors.to(self._device))

    def cache_scales(self, attention: str) -> tuple[float, float]:
        key, value = map(self._cache_scale, self._layout.cache_scales(attention))
        return key, value

    def whole(self, name: str) -> Tensor:
        """A tensor as it is stored, on the host."""
        return self._tensor(name, _HOST)

    def _cache_scale(self, name: str | None) -> float:
        scale = 1.0 if name is None else float(self.whole(name))
        if not 0 < scale < math.inf:
            raise CheckpointError(f"tensor {name} is {scale}, but a cache scale must be positive")
        return scale

    def _tensor(
        self, name: str, device: torch.device, kept: Sequence[range] = (), axis: int = 0
    ) -> Tensor:
        shape = list(self._layout.tensors[name].shape)
        whole = rows, columns = Window(range(math.prod(shape[:1])), range(math.prod(shape[1:])))
        read = partial(self._stack, [Piece(name)], self._dtype(Piece(name)), whole, device=device)
        if not kept:
            return read(whole).view(shape)
        shape[axis] = -1
        parts = [read(Window(rows, span) if axis else Window(span, columns))[0] for span in kept]
        return torch.cat(parts, axis).view(shape)

    def _dtype(self, piece: Piece) -> torch.dtype:
        return _DTYPES[self._layout.tensors[piece.name].dtype]

    def _stack(
        self,
        pieces: Sequence[Piece],
        dtype: torch.dtype,
        whole: Window,
        part: Window,
        device: torch.device | None = None,
    ) -> Tensor:
        """Only this thread uses the device, so its memory is laid out alike at every start."""
        size = len(pieces), len(part.rows), len(part.columns)
        stack = torch.empty(size, dtype=dtype, device=device or self._device)
        in_flight: deque[tuple[Future[None], Tensor, Tensor]] = deque()

        def land_oldest() -> None:
            reading, buffer, slot = in_flight.popleft()
            reading.result()
            if buffer is not slot:
                slot.copy_(buffer.to(dtype))

        with ThreadPoolExecutor(_READERS, "redline-read") as readers:
            for chosen, rows, stored_type in self._bands(pieces, part):
                buffer = slot = stack[chosen, rows]
                if stack.is_cuda or stored_type != dtype:
                    buffer = torch.empty(slot.shape, dtype=stored_type, pin_memory=stack.is_cuda)
                data, band = buffer.view(torch.uint8).numpy(), Window(part.rows[rows], part.columns)
                reading = readers.submit(self._fill, data, pieces[chosen], whole, band)
                in_flight.append((reading, buffer, slot))
                if len(in_flight) == 2 * _READERS:
                    land_oldest()
            while in_flight:
                land_oldest()
        return stack

    def _bands(
        self, pieces: Sequence[Piece], part: Window
    ) -> Iterator[tuple[slice, slice, torch.dtype]]:
        """Each is some rows of a large piece, or several small pieces of one type and file."""
        tensors, height, start = self._layout.tensors, len(part.rows), 0
        if not height or not part.columns:
            return
        for _, run in groupby(pieces, lambda p: (tensors[p.name].dtype, tensors[p.name].path)):
            dtype, stop = self._dtype(pieces[start]), start + len(list(run))
            rows = max(_BAND_BYTES // (len(part.columns) * dtype.itemsize), 1)
            count = max(rows // height, 1)
            for first, top in product(range(start, stop, count), range(0, height, rows)):
                yield slice(first, min(first + count, stop)), slice(top, top + rows), dtype
            start = stop

    def _fill(self, data: np.ndarray, pieces: Sequence[Piece], whole: Window, part: Window) -> None:
        """`data` is bytes, [pieces, rows, any]."""
        tensors, item_bytes = self._layout.tensors, self._dtype(pieces[0]).itemsize
        path, height = tensors[pieces[0].name].path, len(part.rows)
        pitch, left = len(whole.columns) * item_bytes, part.columns.start * item_bytes
        try:
            with path.open("rb") as file:
                for piece, rows in zip(pieces, data, strict=True):
                    stored = tensors[piece.name]
                    start = stored.offset + piece.number * stored.nbytes // piece.of
                    start += part.rows.start * pitch
                    if part.columns == whole.columns:
                        file.seek(start)
                        complete = file.readinto(rows.data) == rows.size
                    # Parts of rows are mapped: a call for each row would take minutes.
                    elif complete := os.fstat(file.fileno()).st_size >= start + height * pitch:
                        mapped = np.memmap(file, np.uint8, "r", start, (height, pitch))
                        rows[:] = mapped[:, left : left + rows.shape[1]]
                    if not complete:
                        raise CheckpointError(
                            f"{path} was cut short while {piece.name} was being read"
                        )
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def _refuse_fp8_nan(pieces: Sequence[Piece], values: Tensor) -> None:
    """The GPU's GEMM would read e4m3's two NaN bytes as 480 and -480, and answer as if fine."""
    if not values.numel():
        return
    # They are the largest int8 and the largest uint8, so no temporary tensor is needed.
    positive, negative = (values.view(kind).amax((1, 2)) for kind in (torch.int8, torch.uint8))
    for piece, nan in zip(pieces, ((positive == 0x7F) | (negative == 0xFF)).tolist(), strict=True):
        if nan:
            raise CheckpointError(f"tensor {piece.name} holds NaN")


def _check_scales(pieces: Sequence[Piece], valid: Tensor) -> None:
    for piece, fine in zip(pieces, valid.view(len(pieces), -1).all(1).tolist(), strict=True):
        if not fine:
            raise CheckpointError(f"tensor {piece.name} holds a negative, infinite or NaN scale")
