"""Where the sparse-attention families keep what they cache, to the byte.

The arena is [pages, page bytes]. A page of tokens holds every layer's `Pool`. A page of a
request's state holds rows of its `Ring`s.
"""

from typing import NamedTuple

from redline.spec.shape import ModelShape
from redline.spec.sparse_sizes import RowFormat, overlaps, row_formats
from redline.spec.step import PAGE_TOKENS

_PAGE_ALIGNMENT = 16
_LEAST_WINDOW_ROWS = 16  # in a page


class Pool(NamedTuple):
    """Rows that each stand for `ratio` tokens. Entry e is in the page of token e * ratio.

    Where an entry spans several pages, the layers take turns: this one's is `shift` pages on.
    """

    format: RowFormat
    offset: int  # in a page
    ratio: int = 1
    shift: int = 0


class Ring(NamedTuple):
    """A row for each of a request's latest positions. Position p is row `first + p % slots`.

    Rows are counted through the state's pages as if those held only whole rows of this size. A
    ring has a spare slot for each draft, so a rejected one overwrites nothing that is still read.
    """

    format: RowFormat
    first: int
    slots: int


class LayerCache(NamedTuple):
    entries: Pool | None = None  # latents, or compressed entries
    keys: Pool | None = None  # the indexer's key for each
    window: Ring | None = None
    tail: Ring | None = None  # the compressor's inputs
    key_tail: Ring | None = None


class CacheLayout(NamedTuple):
    layers: list[LayerCache]  # and last the MTP head's
    page_bytes: int
    state_bytes: int = 0
    state_pages: int = 0


def pages_shared_together(shape: ModelShape) -> int:
    """An entry may be stored in any page of its span, so a prefix ends only where spans do."""
    return max(1, max(shape.window.ratios) // PAGE_TOKENS) if shape.window else 1


def cache_layout(shape: ModelShape, cache_dtype: str) -> CacheLayout:
    indexer, (row, key) = shape.indexer, row_formats(shape, cache_dtype)
    assert indexer is not None
    page, numbers = _Page(), range(shape.cached_layers)
    ratios = [shape.window.ratios[layer] if shape.window else 1 for layer in numbers]
    # Lone rows come last. Every other pool then starts on 16 bytes, as a GPU's copies need.
    caches = {
        layer: LayerCache(
            page.pool(row, ratios[layer]) if ratios[layer] else None,
            page.pool(key, ratios[layer]) if layer in indexer.layers else None,
        )
        for layer in sorted(numbers, key=ratios.__getitem__)
    }
    layers = [caches[layer] for layer in numbers]
    if not shape.window:
        return CacheLayout(layers, page.used)

    # Pages must hold the rings' rows, also in a model that has few entries or none.
    tails = [_tail_format(p).nbytes for each in layers for p in (each.entries, each.keys) if p]
    page_bytes = max(page.used, _LEAST_WINDOW_ROWS * row.nbytes, *tails)
    state = _State(page_bytes + -page_bytes % _PAGE_ALIGNMENT, shape.drafts)
    layers = [
        each._replace(
            window=state.ring(row, shape.window.tokens),
            tail=state.tail(each.entries),
            key_tail=state.tail(each.keys),
        )
        for each in layers
    ]
    return CacheLayout(layers, state.page_bytes, state.nbytes, state.page + 1)


def _tail_format(pool: Pool) -> RowFormat:
    """A token's values, and then the logits of their weights."""
    return RowFormat(4, 2 * (1 + overlaps(pool.ratio)) * pool.format.width)


class _Page:
    def __init__(self) -> None:
        self.used = 0
        self._turns: list[Pool] = []  # places that are free in the later pages of a span

    def pool(self, row: RowFormat, ratio: int) -> Pool:
        if ratio > PAGE_TOKENS and self._turns:
            return self._turns.pop()
        pool = Pool(row, self.used, ratio)
        self.used += -(-PAGE_TOKENS // ratio) * row.nbytes
        self._turns += [pool._replace(shift=shift) for shift in range(1, ratio // PAGE_TOKENS)]
        return pool


class _State:
    def __init__(self, page_bytes: int, drafts: int) -> None:
        self.page_bytes, self._drafts = page_bytes, drafts
        self.nbytes = self.page = self._used = 0  # the last is of that page

    def ring(self, row: RowFormat, span: int) -> Ring:
        size, slots = row.nbytes, span + self._drafts
        per_page = self.page_bytes // size
        first = self.page * per_page + min(-(-self._used // size), per_page)
        self.page, last = divmod(first + slots - 1, per_page)
        self._used = (last + 1) * size
        self.nbytes += slots * size
        return Ring(row, first, slots)

    def tail(self, pool: Pool | None) -> Ring | None:
        return pool and self.ring(_tail_format(pool), (1 + overlaps(pool.ratio)) * pool.ratio)
