"""The cache's layout, for any mixture of what layers can ask for."""

import random

import numpy as np
import pytest

from redline.spec.layers.cache import LayerCache, Pool, Ring, RowFormat, cache_layout

ROW, KEY = RowFormat(2, 48), RowFormat(1, 16, 16, 16)
KINDS = [
    LayerCache(planes=(8192, 8192)),
    LayerCache(planes=(8192, 8192), keys=Pool(KEY, ratio=4)),
    LayerCache(state_bytes=30_000),
    LayerCache(Pool(ROW, ratio=128), window=Ring(ROW, slots=131)),
    LayerCache(Pool(ROW, ratio=4), Pool(KEY, ratio=4), tail=Ring(RowFormat(4, 96), slots=11)),
]


@pytest.mark.parametrize("seed", range(30))
def test_no_byte_has_two_uses_in_any_mixture_of_attention_kinds(seed):
    draw = random.Random(seed)
    layout = cache_layout([draw.choice(KINDS[3:]), *draw.choices(KINDS, k=draw.randrange(8))])
    tokens, state = (
        np.zeros((pages, layout.chunks, layout.chunk_bytes), np.int8)
        for pages in (layout.page_group, layout.state_pages)
    )
    expected = 0
    for layer in layout.layers:
        for chunk, size in enumerate(layer.planes, layer.first_plane):
            tokens[:, chunk, :size] += 1
            expected += layout.page_group * size
        for row, offset, ratio, shift in filter(None, (layer.entries, layer.keys)):
            size = max(64 // ratio, 1) * row.nbytes
            tokens[shift :: max(ratio // 64, 1), layer.pool_chunk, offset : offset + size] += 1
            expected += 64 * layout.page_group // ratio * row.nbytes
        state.reshape(-1)[layer.state_index * layer.state_bytes :][: layer.state_bytes] += 1
        for row, first, slots in filter(None, (layer.window, layer.tail)):
            for slot in range(first, first + slots):
                page, index = divmod(slot, layout.chunk_bytes // row.nbytes)
                state[page, -1, index * row.nbytes :][: row.nbytes] += 1
    assert (np.count_nonzero(tokens), np.count_nonzero(state)) == (expected, layout.state_bytes)
