"""Reads weights from a checkpoint's files, in the formats in which they are stored."""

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

from redline.checkpoint.int4 import read_int4
from redline.checkpoint.slicing import Region, join_rows, read_shard
from redline.checkpoint.weight_index import StoredMatrix, TensorPart, WeightIndex
from redline.kernels.formats import Matrix
from redline.spec.errors import CheckpointError
from redline.spec.layers.weights import MatrixSpec, Shard, TensorSpec
from redline.spec.weight_formats import ACT_ORDER_REFUSAL, FORMATS, WeightFormat, for_columns

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.uint8,  # checkpoints use this type only for packed codes, which have no sign
    "I32": torch.int32,
    "I64": torch.int64,
    # No model reads these types, but `redline quantize` copies the tensors that a model skips.
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "I16": torch.int16,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
}
_E4M3_NAN = 0x7F  # every byte above it has the sign bit set
_E8M0_NAN = 0xFF
_HOST = torch.device("cpu")
_ONE_VALUE = Region(range(1), range(1))
# The reading threads mostly wait for the disk, so their number does not depend on the cores.
_READERS, _CHUNK_BYTES = 8, 4 * 2**20


class StoredWeights:
    """Gives the model's loader a checkpoint's weights on a device, and refuses impossible values.

    Only the rank's own shard is read. Threads read it in chunks, and the host holds at most two
    chunks for each thread, so loading needs little host memory.
    """

    def __init__(self, index: WeightIndex, device: torch.device, gptq_v2: bool = False) -> None:
        self._index = index
        self._device = device
        self._gptq_v2 = gptq_v2  # see `ModelShape.gptq_v2`

    def tensor(self, spec: TensorSpec) -> Tensor:
        tensor = self._tensor(self._index.tensor(spec), self._device, spec.shard, spec.axis)
        if spec.role == "ids" and not 0 <= tensor.min() <= tensor.max() < spec.bound:
            raise CheckpointError(f"tensor {spec.name} holds an id outside 0 to {spec.bound - 1}")
        # A NaN in a router's bias would only skew routing, unseen. One in an embedding's row fails
        # just the requests that use its token, and unused rows may hold anything.
        if spec.role != "embedding" and tensor.isnan().any():
            raise CheckpointError(f"tensor {spec.name} holds NaN")
        return tensor

    def format_of(self, spec: MatrixSpec) -> WeightFormat:
        return self._index.matrices(spec)[0].format

    def matrix(self, spec: MatrixSpec) -> Matrix:
        stored, whole = self._index.matrices(spec), Region(range(spec.rows), range(spec.columns))
        shard = spec.shard or Shard(range(len(stored)), (whole.rows,), whole.columns)
        held = [stored[expert] for expert in shard.experts]
        if held[0].per_tensor:
            return self._per_tensor(held, whole, shard)
        if held[0].layout:
            return self._int4(held, whole, shard)
        return read_shard(partial(self._matrix, held, whole), held[0].format, shard)

    def _int4(self, stored: Sequence[StoredMatrix], whole: Region, shard: Shard) -> Matrix:
        format = stored[0].format
        if parts := [matrix.group_index for matrix in stored if matrix.group_index]:
            in_order = torch.arange(len(whole.columns)) // FORMATS[format].block_columns
            valid = self._vectors(parts, torch.int32, whole.columns) == in_order
            _require(parts, valid, f"groups out of order; {ACT_ORDER_REFUSAL}")
        if parts := [matrix.bias for matrix in stored if matrix.bias]:
            valid = self._vectors(parts, torch.float32, whole.rows) == 0
            _require(parts, valid, "a bias, which this model's layers do not have")

        def read(region: Region) -> Matrix:
            matrix = read_int4(self._stack, stored, whole, self._gptq_v2, region)
            assert matrix.scales is not None
            parts = [each.scales for each in stored if each.scales]
            _require(parts, matrix.scales.isfinite(), "an infinite or NaN scale")
            return matrix

        return read_shard(read, for_columns(format, shard.columns), shard)

    def _vectors(self, parts: Sequence[TensorPart], dtype: torch.dtype, length: range) -> Tensor:
        row = Region(range(1), length)
        return self._stack(parts, dtype, row, row, _HOST)

    def _per_tensor(self, stored: Sequence[StoredMatrix], whole: Region, shard: Shard) -> Matrix:
        """Gives every block its matrix's one scale, so a shard may start anywhere."""
        format, regions = stored[0].format, [Region(rows, shard.columns) for rows in shard.rows]
        runs = [self._values(stored, whole, region) for region in regions]
        values = join_rows(runs) if len(runs) > 1 else runs[0]
        parts = [matrix.scales for matrix in stored if matrix.scales]
        scales = _checked_scales(parts, self._stack(parts, torch.float32, _ONE_VALUE, _ONE_VALUE))
        blocks = FORMATS[format].scale_shape(values.shape[1], len(shard.columns))
        return Matrix(format, values, scales.repeat(1, *blocks))

    def _values(self, stored: Sequence[StoredMatrix], whole: Region, region: Region) -> Tensor:
        format, parts = stored[0].format, [matrix.values for matrix in stored]
        regions = whole.in_values(format), region.in_values(format)
        values = self._stack(parts, _DTYPES[FORMATS[format].value_dtypes[0]], *regions)
        if values.dtype == torch.float8_e4m3fn:
            _refuse_fp8_nan(parts, values)
        return values

    def _matrix(self, stored: Sequence[StoredMatrix], whole: Region, region: Region) -> Matrix:
        """Reads the same `region` of each matrix. `whole` gives their full size."""
        format = stored[0].format
        spec, values = FORMATS[format], self._values(stored, whole, region)
        if not spec.is_quantized:
            return Matrix(format, values)

        parts = [matrix.scales for matrix in stored if matrix.scales]
        regions = whole.in_scales(format), region.in_scales(format)
        scales = _checked_scales(parts, self._stack(parts, _DTYPES[spec.scale_dtypes[0]], *regions))
        if not (parts := [matrix.global_scale for matrix in stored if matrix.global_scale]):
            return Matrix(format, values, scales)

        written = self._stack(parts, torch.float32, _ONE_VALUE, _ONE_VALUE, _HOST).flatten()
        divides = torch.tensor([matrix.global_divides for matrix in stored])
        factors = _checked_scales(parts, torch.where(divides, 1 / written, written))
        return Matrix(format, values, scales, factors.to(self._device))

    def cache_scales(self, attention: str) -> tuple[float, float]:
        key, value = map(self._cache_scale, self._index.cache_scales(attention))
        return key, value

    def raw_tensor(self, name: str) -> Tensor:
        """Reads a whole tensor to the host, in its stored type and without checks."""
        stored = self._index.tensors[name]
        if stored.dtype not in _DTYPES:
            raise CheckpointError(f"tensor {name} has type {stored.dtype}, which cannot be copied")
        tensor = self._tensor(name, _HOST)
        return tensor.view(torch.int8) if stored.dtype == "I8" else tensor

    def _cache_scale(self, name: str | None) -> float:
        scale = 1.0 if name is None else float(self.raw_tensor(name))
        if not 0 < scale < math.inf:
            raise CheckpointError(f"tensor {name} is {scale}, but a cache scale must be positive")
        return scale

    def _tensor(
        self, name: str, device: torch.device, shard: Sequence[range] = (), axis: int = 0
    ) -> Tensor:
        shape, part = list(self._index.tensors[name].shape), TensorPart(name)
        whole = rows, columns = Region(range(math.prod(shape[:1])), range(math.prod(shape[1:])))
        read = partial(self._stack, [part], self._dtype(part), whole, device=device)
        if not shard:
            return read(whole).view(shape)
        shape[axis] = -1
        spans = [read(Region(rows, span) if axis else Region(span, columns))[0] for span in shard]
        return torch.cat(spans, axis).view(shape)

    def _dtype(self, part: TensorPart) -> torch.dtype:
        return _DTYPES[self._index.tensors[part.name].dtype]

    def _stack(
        self,
        parts: Sequence[TensorPart],
        dtype: torch.dtype,
        whole: Region,
        region: Region,
        device: torch.device | None = None,
    ) -> Tensor:
        """Reads `region` of each part into one tensor [parts, rows, columns].

        Only the calling thread uses the device, so allocations come in one order at every start.
        """
        size = len(parts), len(region.rows), len(region.columns)
        stack = torch.empty(size, dtype=dtype, device=device or self._device)
        in_flight: deque[tuple[Future[None], Tensor, Tensor]] = deque()

        def finish_oldest() -> None:
            reading, buffer, target = in_flight.popleft()
            reading.result()
            if buffer is not target:
                target.copy_(buffer.to(dtype))

        with ThreadPoolExecutor(_READERS, "redline-read") as readers:
            for chosen, rows, stored_type in self._chunks(parts, region):
                buffer = target = stack[chosen, rows]
                if stack.is_cuda or stored_type != dtype:
                    buffer = torch.empty(target.shape, dtype=stored_type, pin_memory=stack.is_cuda)
                data = buffer.view(torch.uint8).numpy()
                chunk = Region(region.rows[rows], region.columns)
                reading = readers.submit(self._fill, data, parts[chosen], whole, chunk)
                in_flight.append((reading, buffer, target))
                if len(in_flight) == 2 * _READERS:
                    finish_oldest()
            while in_flight:
                finish_oldest()
        return stack

    def _chunks(
        self, parts: Sequence[TensorPart], region: Region
    ) -> Iterator[tuple[slice, slice, torch.dtype]]:
        """Yields the parts, the rows and the stored type of each read.

        A chunk is some rows of one large part, or several small parts of one type and file.
        """
        tensors, height, start = self._index.tensors, len(region.rows), 0
        if not height or not region.columns:
            return
        for _, run in groupby(parts, lambda p: (tensors[p.name].dtype, tensors[p.name].path)):
            dtype, stop = self._dtype(parts[start]), start + len(list(run))
            rows = max(_CHUNK_BYTES // (len(region.columns) * dtype.itemsize), 1)
            count = max(rows // height, 1)
            for first, top in product(range(start, stop, count), range(0, height, rows)):
                yield slice(first, min(first + count, stop)), slice(top, top + rows), dtype
            start = stop

    def _fill(
        self, data: np.ndarray, parts: Sequence[TensorPart], whole: Region, region: Region
    ) -> None:
        """Reads one chunk into `data`, which is uint8 [parts, rows, bytes of a row]."""
        tensors, item_bytes = self._index.tensors, self._dtype(parts[0]).itemsize
        path, height = tensors[parts[0].name].path, len(region.rows)
        pitch, left = len(whole.columns) * item_bytes, region.columns.start * item_bytes
        try:
            with path.open("rb") as file:
                for part, rows in zip(parts, data, strict=True):
                    stored = tensors[part.name]
                    start = stored.offset + part.number * stored.nbytes // part.of
                    start += region.rows.start * pitch
                    if region.columns == whole.columns:
                        file.seek(start)
                        complete = file.readinto(rows.data) == rows.size
                    # Partial rows are memory-mapped, because a read for each would take minutes.
                    elif complete := os.fstat(file.fileno()).st_size >= start + height * pitch:
                        mapped = np.memmap(file, np.uint8, "r", start, (height, pitch))
                        rows[:] = mapped[:, left : left + rows.shape[1]]
                    if not complete:
                        raise CheckpointError(
                            f"{path} was cut short while {part.name} was being read"
                        )
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def _refuse_fp8_nan(parts: Sequence[TensorPart], values: Tensor) -> None:
    """The GPU's GEMM would read e4m3's two NaN bytes as 480 and -480, and report no fault."""
    if values.numel():
        # They are the largest int8 and the largest uint8, so no temporary tensor is needed.
        signed, unsigned = (values.view(kind).amax((1, 2)) for kind in (torch.int8, torch.uint8))
        _require(parts, (signed != _E4M3_NAN) & (unsigned != 0xFF), "NaN")


def _checked_scales(parts: Sequence[TensorPart], scales: Tensor) -> Tensor:
    """Returns the scales in the type that `Matrix` holds, which for E8M0 is plain bytes."""
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
        valid = scales != _E8M0_NAN
    elif scales.dtype == torch.float8_e4m3fn:
        valid = scales.view(torch.uint8) < _E4M3_NAN
    else:
        valid = scales.isfinite() & (scales >= 0)
    _require(parts, valid, "a negative, infinite or NaN scale")
    return scales


def _require(parts: Sequence[TensorPart], valid: Tensor, fault: str) -> None:
    for part, fine in zip(parts, valid.view(len(parts), -1).all(1).tolist(), strict=True):
        if not fine:
            raise CheckpointError(f"tensor {part.name} holds {fault}")
