"""Places what each layer caches within a page, to the byte.

The cache is one allocation, [chunks, pages, chunk bytes], and a page is its slice of every chunk.
A page holds either 64 tokens of every layer, or a part of one request's state. A layer can ask for:

| Form   | Grows with | Where it goes                                                            |
| plane  | tokens     | A chunk of its own, such as GQA's keys. A model's planes have one size.  |
| `Pool` | tokens     | Rows in the last chunk, which all layers share                           |
| state  | requests   | Bytes spread over all the chunks of the request's first state pages      |
| `Ring` | requests   | Rows in the last chunk of the request's other state pages                |

A layer with planes needs chunks of just their size, so its pool may go into an earlier chunk.
"""

from collections.abc import Sequence
from typing import NamedTuple

from redline.spec.step import PAGE_TOKENS

ITEM_BYTES = {"float32": 4, "bf16": 2, "bfloat16": 2, "fp8_e4m3": 1}  # by the KV cache's dtype

_CHUNK_ALIGNMENT = 16
STATE_ALIGNMENT = 8192  # a GPU moves recurrent state in pieces of this size, each within a chunk
_LEAST_WINDOW_ROWS = 16  # in a chunk


class RowFormat(NamedTuple):
    """A cached row of `width` values in fp32, bf16 or e4m3. Only e4m3 uses the other fields.

    An e4m3 row holds, in order: its first `coded` values in e4m3, a scale for each `block` of them,
    padding to four bytes, and the remaining values in bf16. A four-byte scale is fp32, and brings
    its block's largest value to 448. A one-byte scale is the next power of two (E8M0).
    """

    item_bytes: int
    width: int
    coded: int = 0
    block: int = 1
    scale_bytes: int = 4

    @property
    def uncoded_at(self) -> int:
        end = self.coded + -(-self.coded // self.block) * self.scale_bytes
        return end + -end % 4

    @property
    def nbytes(self) -> int:
        if self.item_bytes == 1:
            return self.uncoded_at + 2 * (self.width - self.coded)
        return self.item_bytes * self.width


class Pool(NamedTuple):
    """Rows that each stand for `ratio` tokens. Entry e is in the page of token e * ratio.

    If an entry spans several pages, layers share one offset, and each uses another of those pages.
    """

    format: RowFormat
    offset: int = 0  # bytes into the chunk
    ratio: int = 1
    shift: int = 0  # pages after the entry's first


class Ring(NamedTuple):
    """A row for each of a request's latest positions. Position p is row `first + p % slots`.

    Rows are counted through the state's pages as if those held only whole rows of this size. A
    ring has a spare slot for each draft, so a rejected one overwrites nothing that is still read.
    """

    format: RowFormat
    first: int = 0
    slots: int = 1


class LayerCache(NamedTuple):
    """What one layer caches. Its description gives the sizes, and `cache_layout` the positions."""

    entries: Pool | None = None  # latents, or compressed entries
    keys: Pool | None = None  # the indexer's key for each entry
    window: Ring | None = None
    tail: Ring | None = None  # the compressor's inputs that are not yet part of an entry
    key_tail: Ring | None = None  # the same for the indexer's compressor
    ngram_tail: Ring | None = None  # what the n-gram embedding's convolution reads
    planes: tuple[int, ...] = ()  # the bytes of each in a page
    state_bytes: int = 0  # for each request
    first_plane: int = 0  # a chunk's index
    pool_chunk: int = -1  # the index of the chunk with its pool, from the end
    state_index: int = 0  # among the layers that have state

    @property
    def compressed(self) -> list[tuple[Ring, Pool]]:
        """For each compressor, the ring of its inputs and the pool that it fills."""
        pairs = (self.tail, self.entries), (self.key_tail, self.keys)
        return [(tail, pool) for tail, pool in pairs if tail and pool]

    @property
    def is_only_state(self) -> bool:
        return self == LayerCache(state_bytes=self.state_bytes)


class CacheLayout(NamedTuple):
    layers: list[LayerCache]
    chunks: int
    chunk_bytes: int
    state_bytes: int  # for each request, with its rings
    state_pages: int
    page_group: int  # an entry may span this many pages, so a shared prefix is a multiple of it
    has_rings: bool

    @property
    def page_bytes(self) -> int:
        return self.chunks * self.chunk_bytes


def cache_layout(wanted: Sequence[LayerCache]) -> CacheLayout:
    fields = [(i, *field) for i, layer in enumerate(wanted) for field in layer._asdict().items()]
    pools = [field for field in fields if isinstance(field[2], Pool)]
    rings = [field for field in fields if isinstance(field[2], Ring)]
    layers: list[LayerCache] = []
    planes: list[int] = []
    states: list[int] = []
    for layer in wanted:
        layers.append(layer._replace(first_plane=len(planes), state_index=len(states)))
        planes += layer.planes
        states += filter(None, [layer.state_bytes])

    # Pools with one row in a page come last, so that the others start on 16 bytes for GPU copies.
    used, pool_chunks, unused_pages = 0, 1, list[Pool]()
    for i, name, pool in sorted(pools, key=lambda field: field[2].ratio):
        if pool.ratio > PAGE_TOKENS and unused_pages:
            pool = unused_pages.pop()
        else:
            size = -(-PAGE_TOKENS // pool.ratio) * pool.format.nbytes
            if layers[i].planes and used + size > planes[0]:
                used, pool_chunks = 0, pool_chunks + 1
            pool = pool._replace(offset=used)
            used += size
            unused_pages += [pool._replace(shift=n) for n in range(1, pool.ratio // PAGE_TOKENS)]
        layers[i] = layers[i]._replace(**{name: pool}, pool_chunk=-pool_chunks)

    # A chunk must hold the rings' rows, also in a model that has few entries or none.
    least = (r.format.nbytes * (_LEAST_WINDOW_ROWS if n == "window" else 1) for _, n, r in rings)
    chunk_bytes = max([used, *planes, *least])
    chunks = len(planes) + pool_chunks * bool(pools or rings)
    chunk_bytes += -chunk_bytes % (STATE_ALIGNMENT if states and not planes else _CHUNK_ALIGNMENT)

    page, used = -(-sum(states) // (chunks * chunk_bytes or 1)), 0
    for i, name, ring in rings:
        size = ring.format.nbytes
        per_page = chunk_bytes // size
        first = page * per_page + min(-(-used // size), per_page)
        page, last = divmod(first + ring.slots - 1, per_page)
        used = (last + 1) * size
        states.append(ring.slots * size)
        layers[i] = layers[i]._replace(**{name: ring._replace(first=first)})
    group = max([1, *(pool.ratio // PAGE_TOKENS for _, _, pool in pools)])
    state = sum(states), page + bool(rings)
    return CacheLayout(layers, chunks, chunk_bytes, *state, group, bool(rings))
