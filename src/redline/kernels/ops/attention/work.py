"""Builds the work lists of the GPU's GQA kernels.

A list's rows have the fields of `DecodeWork` in work.cuh, or of `Work` in prefill.cu.
"""

from typing import NamedTuple

import numpy as np

from redline.spec.step import PAGE_TOKENS, Ints, unroll

DECODE_WORDS, PREFILL_WORDS = 10, 4
PREFILL_ROWS = 128  # query rows in an item: tokens times query heads per KV head
CHAINED_TOKENS = 4  # a request's consecutive tokens that share one read of its pages
_MIN_SPLIT_TOKENS, _MAX_SPLITS = 128, 128
# The workspace holds this many splits' results. Tokens that do not fit run in one block.
_PARTIALS = 8192
_EXTRA_ITEMS = 1024  # the most that dividing tokens among blocks adds to a list
# Starting an item takes about as long as reading _ITEM_KEYS keys, and storing splits makes it
# _STORING times as slow.
_ITEM_KEYS, _STORING = 64, 1.05
# Several rounds of items can pay if a block has over _LONG_SHARE keys, and one round would be more
# uneven than _EVEN.
_LONG_SHARE, _EVEN = 1024, 1.15
# Item sizes to try, as multiples of the size that would fill some rounds of blocks exactly.
_SLACKS = np.array([[1.0], [1.04], [1.08], [1.15], [1.25], [1.4], [1.6], [2.0]])
_MASKED_BUDGETS = 8


def max_splits(kv_heads: int) -> int:
    """The most splits of a token. With these, one long request fills a card."""
    return max(1, _MAX_SPLITS // 32 // kv_heads) * 32


def split_tokens(positions: Ints, most_splits: int) -> Ints:
    """The keys in each of a token's splits, which fix the order of its sums: decode_splits.cuh."""
    least = np.minimum(np.maximum(positions // (32 * PAGE_TOKENS) + 1, 2), 4)
    sizes: Ints = np.maximum(least, positions // (PAGE_TOKENS * most_splits) + 1) * PAGE_TOKENS
    return sizes


def decode_width(sm_count: int, kv_heads: int) -> int:
    """How many decode items the GPU runs at once."""
    return max(1, sm_count // kv_heads)


def max_decode_items(tokens: int) -> int:
    return min(tokens * _MAX_SPLITS, tokens + _EXTRA_ITEMS)


def max_partials(tokens: int) -> int:
    return min(tokens * _MAX_SPLITS, _PARTIALS)


def max_prefill_items(tokens: int, spans: int, group: int) -> int:
    return min(tokens, spans) + tokens // (PREFILL_ROWS // group)


def decode_items(
    tokens: Ints,
    rows: Ints,
    positions: Ints,
    cached: Ints,
    width: int,
    most_splits: int = _MAX_SPLITS,
    chained: bool = False,
) -> Ints:
    """The work list for generated tokens, whose indices in the batch are `tokens`.

    `cached` counts, for each token, the positions that earlier steps cached. The GPU runs `width`
    items at once, and a token's splits are divided among as many items as it takes to keep it busy.
    If `chained`, an item may hold several tokens of a request. No choice here changes a result.
    """
    if not len(tokens):
        return np.empty((0, DECODE_WORDS), np.int32)
    sizes = split_tokens(positions, most_splits)
    # While each split of each token can have a block, fewer tokens in an item end sooner.
    wanted = int(-(-(positions // sizes + 1).sum() // width))
    together = min(CHAINED_TOKENS, 1 << (wanted - 1).bit_length()) if chained else 1
    firsts, counts = np.arange(len(tokens)), np.ones_like(tokens)
    if together > 1:
        firsts = np.flatnonzero(_offsets_in_spans(tokens, rows, positions) % together == 0)
        counts = np.diff(firsts, append=len(tokens))
    order = np.argsort(-positions[firsts], kind="stable")  # the longest get the workspace first
    firsts, counts = firsts[order], counts[order]
    lasts = firsts + counts - 1
    # This also suffices if speculation moves the tokens to earlier positions.
    reserved = np.minimum(positions[lasts] // _MIN_SPLIT_TOKENS + 1, most_splits)
    plan = _balance(positions[lasts] + 1, sizes[lasts], reserved * counts, width)

    own = tokens[firsts], rows[firsts], positions[firsts], counts
    columns = *own, counts, plan.pieces, plan.first_partials, reserved, cached[firsts], counts
    items = np.array(columns, np.int32).T[plan.groups]
    items[:, 4], items[:, 9] = plan.piece, -1
    # With each group's earliest entry, the merge often finds the entry in its first load.
    divided = np.sort(np.unique(plan.groups, return_index=True)[1][plan.pieces > 1])
    items[: len(divided), 9] = divided
    return items


def _offsets_in_spans(tokens: Ints, rows: Ints, positions: Ints) -> Ints:
    index = np.arange(len(tokens), dtype=np.int32)
    follows = (np.diff(tokens) == 1) & (np.diff(positions) == 1) & (np.diff(rows) == 0)
    offsets: Ints = index - np.maximum.accumulate(np.where(np.append(False, follows), 0, index))
    return offsets


class _Plan(NamedTuple):
    """How groups of tokens are divided into items."""

    time: float  # that the busiest block takes, in keys
    pieces: Ints  # by group, like `first_partials`
    first_partials: Ints
    groups: Ints  # by item, like `piece`, in the list's order
    piece: Ints


def _balance(keys: Ints, split_keys: Ints, partials: Ints, width: int) -> _Plan:
    """Tries one round of items, and then several rounds of smaller ones if that is uneven."""
    splits, total = -(-keys // split_keys), int(keys.sum())

    if splits.sum() <= width and partials.sum() <= _PARTIALS:  # each split gets a block
        return _Plan(0, splits, np.cumsum(partials) - partials, *unroll(splits))

    def plan(count: int) -> _Plan:
        """The finest division into at most `count` items, if there is one."""
        choices = np.minimum(np.ceil(keys / (_SLACKS * total / count)), splits).astype(np.int32)
        pieces = choices[np.argmax(choices.sum(1) <= count)]
        ends = np.cumsum(np.where(pieces > 1, partials, 0), dtype=np.int32)
        pieces = np.where(ends > _PARTIALS, 1, pieces)
        groups, piece = unroll(pieces)
        bounds = splits[groups] * (piece + np.array([[0], [1]])) // pieces[groups]
        begins, ends_in_keys = np.minimum(bounds * split_keys[groups], keys[groups])
        costs = (ends_in_keys - begins) * np.where(pieces > 1, _STORING, 1)[groups] + _ITEM_KEYS
        # Among items of about one cost, the first pieces come first. So requests that share a
        # prefix read it at the same time, and all but one find it in L2.
        order = np.lexsort((-costs, piece, -np.ceil(costs * (8 / costs.max()))))
        rounds = np.append(costs[order], np.zeros(-len(costs) % width)).reshape(-1, width)
        time = (rounds[::2].sum(0) + rounds[1::2, ::-1].sum(0)).max()  # as for_each_item deals
        return _Plan(time, pieces, ends - partials, groups[order], piece[order])

    best = plan(width)
    good = _EVEN * max(total / width, split_keys.max()) + _ITEM_KEYS * -(-len(keys) // width)
    for count in range(2 * width, min(4 * width, _EXTRA_ITEMS) + 1, width):
        if best.time <= good or total <= _LONG_SHARE * width:
            break
        best = min(best, plan(count), key=lambda each: each.time)
    return best


def picked_items(tokens: Ints, rows: Ints, positions: Ints, most_keys: int, width: int) -> Ints:
    """`decode_items` for tokens that see at most `most_keys` picked keys.

    An item has its token's true position, but its splits are those of the keys that it sees.
    """
    items = decode_items(tokens, rows, np.minimum(positions, most_keys - 1), positions, width)
    items[:, 2] = items[:, 8]
    return items


def masked_tokens(budget: int) -> int:
    """Up to this position, scoring all keys under a mask is faster than gathering a `budget`."""
    return _MASKED_BUDGETS * budget // PAGE_TOKENS * PAGE_TOKENS


def picked_lists(
    generated: Ints, prompts: Ints, budget: int, block: int, group: int, width: int
) -> tuple[Ints, Ints]:
    """The decode and prefill lists for spans [first, row, start, length] that attend to picks.

    The prefill kernel takes a prompt's first `masked_tokens`. Each later token goes to the decode
    kernel, which reads only its own keys.
    """
    firsts, rows, starts, lengths = prompts
    dense = np.clip(masked_tokens(budget) - starts, 0, lengths)
    prefill = prefill_items(firsts, rows, starts, dense, group)
    later = np.stack([firsts + dense, rows, starts + dense, lengths - dense])
    firsts, rows, starts, lengths = np.hstack([generated, later])
    owners, offsets = unroll(lengths)
    tokens = firsts[owners] + offsets, rows[owners], starts[owners] + offsets
    return picked_items(*tokens, budget + block - 1, width), prefill


def prefill_items(firsts: Ints, rows: Ints, starts: Ints, lengths: Ints, group: int) -> Ints:
    """The work list for the prompt spans, which start at the batch indices `firsts`."""
    size = PREFILL_ROWS // group
    spans, index = unroll(-(-lengths // size))
    offsets = index * size
    tokens = firsts[spans] + offsets
    counts = np.minimum(size, lengths[spans] - offsets)
    items = np.stack([tokens, rows[spans], starts[spans] + offsets, counts], 1)
    return items[np.argsort(-items[:, 2], kind="stable")]
