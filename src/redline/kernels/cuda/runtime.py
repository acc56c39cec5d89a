"""Loads kernels onto a GPU and launches them on torch's current stream."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from redline.kernels.cuda.compiler import Kernel, checked, compile_all
from redline.spec.errors import EngineError


@dataclass(frozen=True)
class TensorMap:
    """Describes a contiguous matrix of 32-bit words to the copy engine, which reads it in boxes."""

    address: int
    rows: int
    row_words: int
    box_rows: int
    box_words: int
    swizzled: bool  # whether a box lands in the layout of `swizzled` in ring.cuh
    transposed: bool = False  # whether it is for `copy_transposed_box` in ptx_tma.cuh

    @classmethod
    def of(
        cls, matrix: Tensor, box_rows: int, box_bytes: int, swizzled: bool = False
    ) -> "TensorMap":
        row_words = matrix.shape[1] * matrix.itemsize // 4
        return cls(matrix.data_ptr(), len(matrix), row_words, box_rows, box_bytes // 4, swizzled)


Field = Tensor | TensorMap | int | float | None  # a tensor is a pointer, and a number has 32 bits
Struct = tuple["Field | Struct", ...]
Argument = Field | Struct


class Card(NamedTuple):
    """The properties of a GPU on which launches and tile choices may depend."""

    name: str
    capability: tuple[int, int]
    sm_count: int
    shared_bytes: int  # the most shared memory that one block can have
    has_wgmma: bool


class Runtime:
    """Owns the kernels that are loaded on one GPU. Every launcher in `ops/` goes through it.

    A kernel is compiled at its first launch, or with many others at the end of a `dry_run`. A
    server calls `seal` after start-up, so that nothing compiles while it serves. Every launch uses
    programmatic dependent launch, so kernels must follow the rules in common.cuh.
    """

    def __init__(self, device: torch.device, card: Card, has_all_sms: bool = False) -> None:
        self.device = device
        self.card = card
        # Unless MPS shares the GPU, a kernel may put one block on each SM and have them wait for
        # each other.
        self.has_all_sms = has_all_sms
        self._functions: dict[Kernel, Any] = {}
        self._dry_run_kernels: dict[Kernel, None] | None = None
        self._sealed = False

    @classmethod
    def open(cls, device: torch.device) -> "Runtime":
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)  # makes the context current in this thread
        found: Any = torch.cuda.get_device_properties(device)  # torch's type stub lacks some fields
        capability = found.major, found.minor
        limits = found.multi_processor_count, found.shared_memory_per_block_optin
        sharing = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED
        shared = checked(driver.cuDeviceGetAttribute(sharing, checked(driver.cuCtxGetDevice())))
        return cls(device, Card(found.name, capability, *limits, found.major == 9), not shared)

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """Inside, launches only record their kernels. Those are then compiled in parallel."""
        wanted: dict[Kernel, None] = {}
        self._dry_run_kernels = wanted
        try:
            yield
        finally:
            self._dry_run_kernels = None
        self._load([kernel for kernel in wanted if kernel not in self._functions])

    def seal(self) -> None:
        """From now on, launching a kernel that is not compiled yet raises instead of stalling."""
        self._sealed = True

    def launch(self, kernel: Kernel, blocks: int, *arguments: Argument, shared: int = 0) -> None:
        if self._dry_run_kernels is not None:
            self._dry_run_kernels[kernel] = None
            return
        if kernel not in self._functions:
            if self._sealed:
                raise EngineError(f"{kernel} was not compiled at start-up")
            self._load([kernel])
        values = [*map(self._convert, arguments)]
        self._start(self._functions[kernel], blocks, kernel.threads, shared, values)

    def _convert(self, value: Argument) -> Any:
        if isinstance(value, tuple):
            fields = [self._convert(field) for field in value]
            return _struct_of(*map(type, fields))(*fields)
        if isinstance(value, int):
            return ctypes.c_int(value)
        if isinstance(value, float):
            return ctypes.c_float(value)
        if isinstance(value, TensorMap):
            return self._encode(value)
        return ctypes.c_void_p(None if value is None else value.data_ptr())

    def _encode(self, tensor_map: TensorMap) -> Any:
        return _encoded(tensor_map)

    def _load(self, kernels: list[Kernel]) -> None:
        attributes = driver.CUfunction_attribute
        for kernel, cubin in zip(kernels, compile_all(kernels, self.card.capability), strict=True):
            module = checked(driver.cuModuleLoadData(cubin))
            function = checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
            static = checked(
                driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            )
            # Two kernels can share an SM only if they split its memory between L1 and shared memory
            # in the same way.
            for attribute, value in (
                (attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
                (
                    attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    self.card.shared_bytes - static,
                ),
            ):
                checked(driver.cuFuncSetAttribute(function, attribute, value))
            self._functions[kernel] = function

    def _start(
        self, function: Any, blocks: int, threads: int, shared: int, values: list[Any]
    ) -> None:
        overlap = driver.CUlaunchAttribute()
        overlap.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        config.attrs, config.numAttrs = [overlap], 1
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(addresses), 0))


@functools.lru_cache(4096)
def _encoded(described: TensorMap) -> Any:
    swizzles = driver.CUtensorMapSwizzle
    row_bytes = 4 * described.row_words
    sizes, strides, box = [described.rows], [row_bytes], [described.box_rows]
    if described.transposed:
        sizes, strides, box = [described.rows // 8, 8], [8 * row_bytes, row_bytes], [8, 8]
    result = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
        1 + len(sizes),
        described.address,
        [*map(driver.cuuint64_t, [described.row_words, *sizes])],
        [*map(driver.cuuint64_t, strides)],
        [*map(driver.cuuint32_t, [described.box_words, *box])],
        [driver.cuuint32_t(1)] * (1 + len(sizes)),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzles.CU_TENSOR_MAP_SWIZZLE_128B
        if described.swizzled
        else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    encoded = checked(result)
    return (ctypes.c_uint64 * 16).from_buffer_copy(ctypes.string_at(encoded.getPtr(), 128))


@functools.cache
def _struct_of(*types: type) -> type:
    fields = [(f"field{number}", each) for number, each in enumerate(types)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})
