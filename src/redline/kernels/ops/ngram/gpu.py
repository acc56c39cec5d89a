"""Lets a GPU read an n-gram table in host memory, and launches the kernels that use the table."""

import weakref
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from torch import Tensor

from redline.kernels.batch import Batch, SparseCache
from redline.kernels.cuda.compiler import checked, kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.gpu_rows import ring_of, tokens_of
from redline.kernels.host_table import HostTable, PlacedTable
from redline.spec.errors import EngineError
from redline.spec.layers.ngram import row_width

_MAX_WARPS, _THREADS = 16, 256  # of embed_ngrams.cu, and of the other two kernels


def place_table(runtime: Runtime, table: HostTable) -> PlacedTable:
    """Pins the mappings, which reads them from disk. Kernels then read rows over the host's bus."""
    pinned: list[np.ndarray] = []
    if runtime.device.type == "cuda":  # tests run the kernels on an emulator
        context = checked(driver.cuCtxGetCurrent())
        weakref.finalize(table, _unpin, context, pinned).atexit = False
        addresses = [_pin(mapping, pinned) for mapping in table.mappings]
    else:
        addresses = [mapping.ctypes.data for mapping in table.mappings]
    return PlacedTable(table, table.constants(addresses).to(runtime.device))


def _pin(mapping: np.ndarray, pinned: list[np.ndarray]) -> int:
    flags = driver.CU_MEMHOSTREGISTER_DEVICEMAP
    flags |= 0 if mapping.flags.writeable else driver.CU_MEMHOSTREGISTER_READ_ONLY
    [status] = driver.cuMemHostRegister(mapping.ctypes.data, mapping.nbytes, flags)
    if status:
        raise EngineError(
            f"CUDA cannot pin the n-gram table ({status.name}); it needs that much free host "
            "memory, and a checkpoint on a local file system"
        )
    pinned.append(mapping)
    return int(checked(driver.cuMemHostGetDevicePointer(mapping.ctypes.data, 0)))


def _unpin(context: Any, pinned: list[np.ndarray]) -> None:
    driver.cuCtxPushCurrent(context)
    for mapping in pinned:
        driver.cuMemHostUnregister(mapping.ctypes.data)
    driver.cuCtxPopCurrent()


def embed_ngrams(runtime: Runtime, table: PlacedTable, eos: int, batch: Batch) -> Tensor:
    host, heads = table.host, len(table.host.head_rows)
    out = batch.rows.new_empty(len(batch.rows), heads * host.width, dtype=torch.bfloat16)
    warps = min(heads, _MAX_WARPS)
    sizes = {"HEADS": heads, "WARPS": warps, "ORDER": len(host.multipliers)}
    sizes |= {"VALUES_PER_ROW": host.width, "ITEM_BYTES": host.dtype.itemsize}
    runtime.launch(
        kernel("ops/ngram/embed_ngrams.cu", 32 * warps, **sizes),
        len(out),
        *(table.constants, batch.tables.history, tokens_of(batch), out),
        *(host.shard_rows, eos, float(host.scale)),
    )
    return out


def gate_ngrams(
    runtime: Runtime, queries: Tensor, projected: Tensor, gain: Tensor, eps: float, count: Tensor
) -> Tensor:
    hidden = projected.shape[1] - queries.shape[1]
    n = queries.shape[1] // hidden
    rows = queries.new_empty(len(queries), row_width(hidden, n), dtype=torch.float32)
    build = kernel("ops/ngram/gate_ngrams.cu", _THREADS, STREAMS=n, HIDDEN=hidden)
    runtime.launch(
        build, len(rows), queries, projected, gain, count, rows, rows.shape[1], float(eps)
    )
    return rows


def add_ngrams(
    runtime: Runtime,
    streams: Tensor,
    n: int,
    rows: Tensor,
    taps: Tensor,
    dilation: int,
    cache: SparseCache,
    slot_tokens: Tensor,
    batch: Batch,
) -> None:
    assert cache.layer.ngram_tail is not None
    sizes = {"STREAMS": n, "HIDDEN": streams.shape[1] // n, "TAPS": len(taps)}
    step = tokens_of(batch, slot_tokens), ring_of(cache.arena, cache.layer.ngram_tail, rows)
    build = kernel("ops/ngram/add_ngrams.cu", _THREADS, **sizes)
    runtime.launch(build, len(rows), streams, taps, *step, dilation)
