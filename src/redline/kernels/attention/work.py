"""The work lists that the GPU attention kernels walk; rows match `struct Work` in each."""

import numpy as np

from redline.spec.step import PAGE_TOKENS, Ints

DECODE_WORDS, PREFILL_WORDS = 8, 4
PREFILL_ROWS = 128  # tokens times query heads per key head
# These two fix the order of decode's sums, and depend on nothing but a token's position.
MIN_SPLIT_TOKENS, MAX_SPLITS = 256, 32
# Splits whose results the workspace holds. Tokens beyond it are each left to a single block.
PARTIALS = 2048


def max_decode_items(tokens: int) -> int:
    return min(tokens * MAX_SPLITS, tokens + PARTIALS)


def max_prefill_items(tokens: int, spans: int, group: int) -> int:
    return min(tokens, spans) + tokens // (PREFILL_ROWS // group)


def runs(lengths: Ints) -> tuple[Ints, Ints]:
    """For runs of these lengths laid end to end: each element's run, and its offset in that run."""
    owners = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    firsts = np.cumsum(lengths, dtype=np.int32) - lengths
    return owners, np.arange(len(owners), dtype=np.int32) - firsts[owners]


def decode_items(rows: Ints, positions: Ints) -> Ints:
    """For the step's first tokens, which are the generated ones."""
    tokens = np.argsort(-positions).astype(np.int32)  # the longest gain most from the workspace
    rows, positions = rows[tokens], positions[tokens]
    pages_per_split = positions // (PAGE_TOKENS * MAX_SPLITS) + 1
    split_tokens = np.maximum(MIN_SPLIT_TOKENS, pages_per_split * PAGE_TOKENS)
    splits = positions // split_tokens + 1
    ends = np.cumsum(splits, dtype=np.int32)
    spread = ends <= PARTIALS
    owners, first = runs(np.where(spread, splits, 1))
    items = np.stack(
        [tokens, rows, positions, split_tokens, splits, splits, splits, ends - splits], 1
    )[owners]
    items[:, 4] = first
    items[:, 5] = np.where(spread[owners], first + 1, items[:, 6])
    work = np.minimum(items[:, 2] + 1, items[:, 5] * items[:, 3]) - first * items[:, 3]
    return items[np.argsort(-work, kind="stable")]


def prefill_items(first_token: int, rows: Ints, starts: Ints, lengths: Ints, group: int) -> Ints:
    """For the prompt spans, which begin at `first_token`."""
    size = PREFILL_ROWS // group
    spans, index = runs(-(-lengths // size))
    offsets = index * size
    tokens = (first_token + np.cumsum(lengths, dtype=np.int32) - lengths)[spans] + offsets
    counts = np.minimum(size, lengths[spans] - offsets)
    items = np.stack([tokens, rows[spans], starts[spans] + offsets, counts], 1)
    return items[np.argsort(-items[:, 2], kind="stable")]
