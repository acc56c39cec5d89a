"""Finds a server's CUDA graph buckets, and the batch sizes that test them all."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from redline.lab.client.server_facts import ServerFacts

MAX_BATCH = 4096
_USUAL_BATCH = 64  # the largest batch to try if the server has no graphs
_SGLANG_SIZES = (1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 512, 16), *range(512, 4097, 32))


class Buckets(NamedTuple):
    """The captured batch sizes. A batch is padded up to the smallest bucket that holds it."""

    sizes: list[int]
    source: str
    graphs: bool  # False if the server has no graphs, and the sizes are our own choice

    def holding(self, batch: int) -> int | None:
        """Returns the bucket that serves this batch, or None if the batch exceeds them all."""
        at = bisect_left(self.sizes, batch)
        return self.sizes[at] if at < len(self.sizes) else None

    def batches(self, limit: int) -> list[int]:
        """Returns each bucket's size, and that size plus one, which pads the next bucket most."""
        wanted = {*self.sizes, *(size + 1 for size in self.sizes if self.graphs)}
        return sorted({min(batch, limit) for batch in wanted})


def find_buckets(
    facts: ServerFacts, asked: Sequence[int], logged: Sequence[int], limit: int | None
) -> Buckets:
    """Takes the first source that names sizes. `limit` is the user's largest batch."""
    settings, graphs = facts.settings, facts.graph_buckets
    if asked:
        return Buckets(sorted(set(asked)), "--buckets", True)
    if sizes := _sizes(graphs):
        return Buckets(sizes, "/server_info", True)
    if graphs is None and not facts.graphs_disabled and settings.get("device") != "cpu":
        if sizes := _sizes(logged):  # SGLang may capture fewer than its settings list
            return Buckets(sizes, "the log", True)
        decode = _item(settings.get("cuda_graph_config"), "decode")
        listed = _item(decode, "bs"), *(settings.get(f"cuda_graph_bs{s}") for s in ("_decode", ""))
        if sizes := next(filter(None, map(_sizes, listed)), []):
            return Buckets(sizes, "/server_info", True)
        if most := facts.max_graph_batch:
            sizes = [*(size for size in _SGLANG_SIZES if size < most), most]
            return Buckets(sizes, "SGLang's usual sizes up to cuda_graph_max_bs", True)
    most = min(limit or _USUAL_BATCH, facts.capacity_per_rank or facts.capacity or MAX_BATCH)
    sizes = [*(1 << bits for bits in range((most - 1).bit_length())), most]
    return Buckets(sizes, "powers of two, since the server names no graphs", False)


def _item(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _sizes(value: Any) -> list[int]:
    items = value[:MAX_BATCH] if isinstance(value, list | tuple) else []
    return sorted({item for item in items if type(item) is int and 0 < item < 2**31})
