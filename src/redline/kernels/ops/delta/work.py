"""Builds the work lists of the GPU's delta-net kernels. Their rows are the structs in runs.cuh."""

from collections.abc import Iterable

import numpy as np

from redline.spec.step import PAGE_TOKENS, Ints, unroll

RUN_WORDS, CHUNK_WORDS, PROMPT_WORDS = 8, 8, 2


def max_chunks(tokens: int, spans: int) -> int:
    return min(tokens, spans) + tokens // PAGE_TOKENS


def run_items(firsts: Ints, rows: Ints, lengths: Ints, committed: Ints) -> Ints:
    """One `Run` per span of generated tokens. With speculation, the GPU fills in `replayed`."""
    items = np.zeros((len(rows), RUN_WORDS), np.int32)
    items[:, 0], items[:, 1], items[:, 2], items[:, 3] = firsts, lengths, rows, committed
    return items


def chunk_items(
    firsts: Ints, rows: Ints, starts: Ints, lengths: Ints, snapshots: Iterable[tuple[int, int, int]]
) -> tuple[Ints, Ints]:
    """The `Chunk` and `Prompt` lists. A snapshot is (row, tokens before it, its table)."""
    counts = -(-lengths // PAGE_TOKENS)
    spans, index = unroll(counts)
    earlier = index * PAGE_TOKENS
    sizes, positions = np.minimum(PAGE_TOKENS, lengths[spans] - earlier), starts[spans] + earlier
    chunks = np.full((len(spans), CHUNK_WORDS), -1, np.int32)
    chunks[:, :5] = np.stack([firsts[spans] + earlier, sizes, rows[spans], positions, earlier], 1)
    for row, tokens, table in snapshots:
        chunks[(rows[spans] == row) & (positions + sizes == tokens), 5] = table
    prompts = np.stack([np.cumsum(counts) - counts, counts], 1, dtype=np.int32)
    return chunks, prompts[np.argsort(-counts, kind="stable")]
