"""Builds the structs and defines of ops/mla/cache_rows.cuh, for the kernels that include it."""

from torch import Tensor

from redline.kernels.batch import Arena, Batch
from redline.kernels.cuda.runtime import Struct
from redline.spec.layers.cache import Pool, Ring, RowFormat

NO_RING: Struct = None, None, None, 0, 0, 0, 0, 0, 0


def format_defines(name: str, row: RowFormat | None) -> dict[str, int]:
    row = row or RowFormat(2, 0)
    coded = row.coded if row.item_bytes == 1 else 0
    sizes = {"WIDTH": row.width, "CODED": coded, "BLOCK": row.block, "SCALE_BYTES": row.scale_bytes}
    return {f"{name}_{size}": value for size, value in sizes.items()}


def rotations_of(table: Tensor) -> Struct:
    return table, table.shape[1]


def tokens_of(batch: Batch, slot_tokens: Tensor | None = None) -> Struct:
    pages = batch.tables.pages
    return batch.count, batch.rows, batch.positions, pages, slot_tokens, pages.shape[1]


def pool_of(arena: Arena, pool: Pool | None) -> Struct:
    if pool is None:
        return None, 0, 0, 1, 0
    start = arena.data[0, pool.offset :]
    return start, arena.data.shape[1], pool.format.nbytes, pool.ratio, pool.shift


def ring_of(arena: Arena, ring: Ring, fresh: Tensor) -> Struct:
    data, tables, size = arena.data, arena.state_tables, ring.format.nbytes
    assert fresh.shape[1] * fresh.itemsize == size
    sizes = data.shape[1], size, fresh.stride(0) * fresh.itemsize, tables.shape[1]
    return data, tables, fresh, *sizes, ring.first, ring.slots
