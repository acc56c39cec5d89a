"""Builds the work lists of the GPU's GQA kernels.

A list's rows have the fields of `DecodeWork` in work.cuh, or of `Work` in prefill.cu.
"""

import math

import numpy as np

from redline.spec.step import PAGE_TOKENS, Ints, unroll

DECODE_WORDS, PREFILL_WORDS = 8, 4
PREFILL_ROWS = 128  # query rows in an item: tokens times query heads per KV head
# These two constants and a token's position alone decide its splits, and so the order of its sums.
MIN_SPLIT_TOKENS, MAX_SPLITS = 128, 32
# The workspace holds this many splits' results. Each token that does not fit runs in one block.
PARTIALS = 1024
# If a block's share is over _LONG_SHARE keys, and one round of items would be more uneven than
# _EVEN, two rounds of smaller items are faster.
_LONG_SHARE, _EVEN = 1024, 1.15


def head_shares(tokens: int, heads: int, kv_heads: int, head_dim: int) -> int:
    """How many blocks share a KV head's queries. With few tokens, a large group needs several."""
    group = heads // kv_heads
    wanted = 4 if tokens <= 2 else 2 if tokens <= 16 else 1
    return math.gcd(wanted, group) if group * head_dim > 2048 else 1


def resident_blocks(tokens: int, kv_heads: int, head_dim: int) -> int:
    """Blocks per SM. With many items, one block computes while the other starts its next item."""
    return 2 if tokens * kv_heads >= 256 and head_dim <= 128 else 1


def decode_width(sm_count: int, tokens: int, heads: int, kv_heads: int, head_dim: int) -> int:
    """How many decode items the GPU runs at once, in a graph that is padded to `tokens`."""
    blocks = sm_count * resident_blocks(tokens, kv_heads, head_dim)
    return max(1, blocks // (kv_heads * head_shares(tokens, heads, kv_heads, head_dim)))


def max_decode_items(tokens: int) -> int:
    return min(tokens * MAX_SPLITS, tokens + PARTIALS)


def max_prefill_items(tokens: int, spans: int, group: int) -> int:
    return min(tokens, spans) + tokens // (PREFILL_ROWS // group)


def decode_items(tokens: Ints, rows: Ints, positions: Ints, cached: Ints, width: int) -> Ints:
    """The work list for generated tokens, whose indices in the batch are `tokens`.

    `cached` counts, for each token, the positions that earlier steps cached. The GPU runs
    `width` items at once, and a token's splits are divided among as many items as it takes to keep
    the GPU busy.
    """
    order = np.argsort(-positions)  # the longest gain most from the workspace
    tokens, rows, positions, cached = tokens[order], rows[order], positions[order], cached[order]
    pages_per_split = positions // (PAGE_TOKENS * MAX_SPLITS) + 1
    split_tokens = np.maximum(MIN_SPLIT_TOKENS, pages_per_split * PAGE_TOKENS)
    splits = positions // split_tokens + 1

    share = (int(positions.sum()) + len(positions)) / width
    pieces = _pieces(positions, splits, share)
    if share > _LONG_SHARE:
        longest = np.minimum(-(-splits // pieces) * split_tokens, positions + 1).max()
        if longest > _EVEN * share or pieces.sum() > width:
            pieces = _pieces(positions, splits, share / 2)
    # This also suffices if speculation moves the token to an earlier position.
    reserved = np.minimum(positions // MIN_SPLIT_TOKENS + 1, MAX_SPLITS)
    ends = np.cumsum(np.where(pieces > 1, reserved, 0), dtype=np.int32)
    pieces[ends > PARTIALS] = 1
    owners, piece = unroll(pieces)
    columns = tokens, rows, positions, split_tokens, splits, splits, ends - reserved, cached
    items = np.stack(columns, 1)[owners]
    items[:, 4:6] = items[:, 4:6] * (piece[:, None] + (0, 1)) // pieces[owners, None]
    keys = np.minimum(items[:, 2] + 1, items[:, 5] * items[:, 3]) - items[:, 4] * items[:, 3]
    return items[np.argsort(-keys, kind="stable")]


def picked_items(tokens: Ints, rows: Ints, positions: Ints, most_keys: int, width: int) -> Ints:
    """`decode_items` for tokens that see at most `most_keys` picked keys.

    An item has its token's true position, but its splits are those of the keys that it sees.
    """
    items = decode_items(tokens, rows, np.minimum(positions, most_keys - 1), positions, width)
    items[:, 2] = items[:, 7]
    return items


def picked_lists(
    generated: Ints, prompts: Ints, budget: int, block: int, group: int, width: int
) -> tuple[Ints, Ints]:
    """The decode and prefill lists for spans [first, row, start, length] that attend to picks.

    Prompt tokens within the `budget` see every key, so the prefill kernel takes them. Each later
    token has keys of its own, and goes to the decode kernel.
    """
    firsts, rows, starts, lengths = prompts
    dense = np.clip(budget // PAGE_TOKENS * PAGE_TOKENS - starts, 0, lengths)
    prefill = prefill_items(firsts, rows, starts, dense, group)
    later = np.stack([firsts + dense, rows, starts + dense, lengths - dense])
    firsts, rows, starts, lengths = np.hstack([generated, later])
    owners, offsets = unroll(lengths)
    tokens = firsts[owners] + offsets, rows[owners], starts[owners] + offsets
    return picked_items(*tokens, budget + block - 1, width), prefill


def _pieces(positions: Ints, splits: Ints, share: float) -> Ints:
    pieces: Ints = np.clip((positions + 1) // max(share, 1), 1, splits).astype(np.int32)
    return pieces


def prefill_items(firsts: Ints, rows: Ints, starts: Ints, lengths: Ints, group: int) -> Ints:
    """The work list for the prompt spans, which start at the batch indices `firsts`."""
    size = PREFILL_ROWS // group
    spans, index = unroll(-(-lengths // size))
    offsets = index * size
    tokens = firsts[spans] + offsets
    counts = np.minimum(size, lengths[spans] - offsets)
    items = np.stack([tokens, rows[spans], starts[spans] + offsets, counts], 1)
    return items[np.argsort(-items[:, 2], kind="stable")]
