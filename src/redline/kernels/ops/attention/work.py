"""Builds the work lists of the GPU's GQA kernels.

A list's rows have the fields of `DecodeWork` in work.cuh, or of `Work` in prefill.cu.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from redline.spec.step import PAGE_TOKENS, Ints, unroll

Floats = NDArray[np.float64]

PREFILL_WORDS = 4
NO_END = 2**31 - 1
PREFILL_ROWS = 128  # query rows in an item: tokens times query heads per KV head
_MIN_SPLIT_TOKENS, _MAX_SPLITS = 128, 128
# The workspace holds this many splits' results. Tokens that do not fit run in one block.
_PARTIALS = 8192
_EXTRA_ITEMS = 1024  # the most that dividing tokens among blocks adds to a list
# Starting an item takes about as long as reading _ITEM_KEYS keys, and storing splits makes it
# _STORING times as slow.
_ITEM_KEYS, _STORING = 64, 1.05
# Several rounds of items can pay if a block has over _LONG_SHARE keys, and one round would be more
# uneven than _EVEN.
_LONG_SHARE, _EVEN = 1024, 1.1
# Item sizes to try, as multiples of the size that would fill some rounds of blocks exactly.
_SLACKS = np.array([[1.0], [1.04], [1.08], [1.15], [1.25], [1.4], [1.6], [2.0]])
# A tapered plan gives a block one item of this part of its share, and then some of this part.
_LARGE_PART, _SMALL_PART = 0.88, 0.08
# Requests are grouped by a prefix of at least _SHARED_PAGES, if they share _SHARED_KEYS in all.
_SHARED_PAGES, _SHARED_KEYS = 16, 32768
_PROBES = (_SHARED_PAGES << np.arange(12)) - 1  # requests are sorted by their pages at these places
# The share of a step's keys that must be repeats, by the bytes of a cached number.
_PAYING_SHARES = {2: 0.3, 1: 0.6}
# With over four tokens the arithmetic sets the pace, and a key takes this many times as long.
_LARGE_GROUP = 1.3
_BOTH_ENDS = np.array([[0], [1]])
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


def group_tokens(head_dim: int, item_bytes: int, has_wgmma: bool) -> int:
    """The most tokens of an item, in a step whose tokens may share a block.

    On Hopper, widening an FP8 cache takes the registers of four tokens. Other cards lack the shared
    memory for eight with heads of 256.
    """
    return 8 if (item_bytes == 2 if has_wgmma else head_dim < 256) else 4


def decode_words(together: int) -> int:
    """The width of a list whose items have places for `together` tokens."""
    return 4 + 4 * together


def places_in(words: int) -> int:
    return words // 4 - 1


def max_decode_items(tokens: int) -> int:
    return min(tokens * _MAX_SPLITS, tokens + min(tokens // 2, _EXTRA_ITEMS) + _EXTRA_ITEMS)


def max_partials(tokens: int) -> int:
    return min(tokens * _MAX_SPLITS, _PARTIALS)


def max_prefill_items(tokens: int, spans: int, group: int) -> int:
    return min(tokens, spans) + tokens // (PREFILL_ROWS // group)


def shared_prefixes(pages: Ints, rows: Ints, cached: Ints) -> tuple[Ints, Ints] | None:
    """Finds the rows whose `cached` positions start in the same pages, if enough of them do.

    Returns an order of `rows` in which those are adjacent, and how many keys each shares with the
    one before it in that order.
    """
    if int(cached.sum()) < _SHARED_KEYS or len(rows) < 2:
        return None
    full = cached // PAGE_TOKENS
    if (longest := np.partition(full, -2)[-2]) < _SHARED_PAGES:
        return None
    probes = pages[rows[:, None], _PROBES[longest > _PROBES]]
    order = np.lexsort(probes.T[::-1]).astype(np.int32)
    probed = probes[order, 0]
    if (probed[1:] != probed[:-1]).all():
        return None
    table, full = pages[rows[order], :longest], full[order]
    differ = table[1:] != table[:-1]
    equal = np.where(differ.any(1), differ.argmax(1), longest)
    common = np.zeros(len(rows), np.int32)
    common[1:] = np.minimum(equal, np.minimum(full[1:], full[:-1]))
    common *= PAGE_TOKENS * (common >= _SHARED_PAGES)
    return (order, common) if common.sum() >= _SHARED_KEYS else None


def grouping_pays(pages: Ints, rows: Ints, cached: Ints, item_bytes: int) -> bool:
    """Whether one token of each row is faster in decode_group.cu than in decode.cu."""
    found = shared_prefixes(pages, rows, cached)
    return found is not None and bool(found[1].sum() >= _PAYING_SHARES[item_bytes] * cached.sum())


class _Groups(NamedTuple):
    """Tokens that read a range of one row's keys together."""

    tokens: Ints  # [groups, places]: indices into the planned tokens, and -1 for an empty place
    begins: Ints
    ends: Ints
    split_keys: Ints  # the largest of their tokens' splits
    divisible: NDArray[np.bool_]  # whether the workspace has room for their splits


def decode_items(
    tokens: Ints,
    rows: Ints,
    positions: Ints,
    cached: Ints,
    width: int,
    most_splits: int = _MAX_SPLITS,
    together: int = 1,
    pages: Ints | None = None,
) -> Ints:
    """The work list for generated tokens, whose indices in the batch are `tokens`.

    `cached` counts, for each token, the positions that earlier steps cached. The GPU runs `width`
    items at once, and a token's splits are divided among as many items as it takes to keep it busy.
    An item holds up to `together` tokens of a request. Given the table of `pages`, it may instead
    hold those of requests that share a prefix. No choice here changes a result.
    """
    if not len(tokens):
        return np.empty((0, decode_words(together)), np.int32)
    firsts, counts = np.arange(len(tokens)), np.ones_like(tokens)
    if together > 1:
        follows = (np.diff(tokens) == 1) & (np.diff(positions) == 1) & (np.diff(rows) == 0)
        firsts = np.flatnonzero(_offsets_in_runs(np.append(False, follows)) % together == 0)
        counts = np.diff(firsts, append=len(tokens))
    order = np.argsort(-positions[firsts], kind="stable")  # the longest get the workspace first
    firsts, counts, places = firsts[order], counts[order], np.arange(together)
    members = np.where(places < counts[:, None], firsts[:, None] + places, -1)
    lasts = positions[firsts + counts - 1]
    # This also suffices if speculation moves the tokens to earlier positions.
    reserved = np.minimum(lasts // _MIN_SPLIT_TOKENS + 1, most_splits)
    slots = np.cumsum(reserved * counts)
    sizes, fits = split_tokens(lasts, most_splits), slots <= _PARTIALS
    groups = _Groups(members, np.zeros_like(lasts), lasts + 1, sizes, fits)
    if pages is not None:
        able = np.flatnonzero(fits & (2 * counts <= together)).astype(np.int32)
        if found := shared_prefixes(pages, rows[firsts[able]], cached[firsts[able]]):
            groups = _with_prefixes(groups, able[found[0]], found[1], counts[able].max())
    plan, own = _balance(groups, width), len(firsts)

    # A token's record is the same in all its items. The last record is that of an empty place.
    divided = (plan.pieces[:own] > 1) | (groups.begins[:own] > 0)
    records = np.full((len(tokens) + 1, 4), -1, np.int32)
    records[members[divided], 2] = (slots - reserved * (counts - places[:, None])).T[divided]
    records[:-1, 0], records[:-1, 1], records[-1] = tokens, positions, (-1, 0, -1, -1)
    listed = groups.tokens[plan.groups]
    items = np.empty((len(listed), 1 + together, 4), np.int32)
    goes_on = (plan.groups >= own) | (plan.ends < groups.ends[plan.groups])
    header = rows[listed[:, 0]], plan.begins, np.where(goes_on, plan.ends, NO_END)
    items[:, 0].T[:], items[:, 1:] = (*header, cached[listed[:, 0]]), records[listed]
    # With each token's earliest place, the merge often finds the token in its first load.
    earliest = np.empty(len(records), np.int32)
    earliest[listed.ravel()[::-1]] = np.arange(listed.size)[::-1]
    to_merge = np.sort(earliest[records[:, 2] >= 0])
    entries, place = np.divmod(np.arange(len(to_merge)), together)
    items[entries, 1 + place, 3] = to_merge
    return items.reshape(len(items), -1)


def _offsets_in_runs(follows: NDArray[np.bool_]) -> Ints:
    index = np.arange(len(follows), dtype=np.int32)
    offsets: Ints = index - np.maximum.accumulate(np.where(follows, 0, index))
    return offsets


def _with_prefixes(own: _Groups, order: Ints, common: Ints, each: int) -> _Groups:
    """Adds groups for the prefixes of `shared_prefixes`, with `each` places for a request."""
    together = own.tokens.shape[1]
    ranks = _offsets_in_runs(common > 0) % (together // each)
    [leaders], owners = np.nonzero(ranks == 0), np.cumsum(ranks == 0) - 1
    ends = np.minimum.reduceat(np.where(ranks, common, NO_END), leaders)
    sizes = np.maximum.reduceat(own.split_keys[order], leaders)
    kept = (ends < NO_END) & (ends >= 2 * sizes)
    tokens = np.full((len(leaders), together), -1)
    tokens[owners[:, None], each * ranks[:, None] + np.arange(each)] = own.tokens[order, :each]
    own.begins[order] = (ends * kept)[owners]
    shared = _Groups(tokens, np.zeros_like(ends), ends, sizes, kept)
    both = zip(map(np.asarray, own), map(np.asarray, shared), strict=True)
    return _Groups._make(np.concatenate([a, b[kept]]) for a, b in both)


class _Plan(NamedTuple):
    """How groups of tokens are divided into items."""

    time: float  # that the busiest block takes, in keys
    pieces: Ints  # by group
    groups: Ints  # by item, in the list's order, like `begins` and `ends`
    begins: Ints
    ends: Ints


def _balance(groups: _Groups, width: int) -> _Plan:
    """Tries one round of items, and then several rounds of smaller ones if that is uneven."""
    sizes = groups.split_keys
    skipped = groups.begins // sizes
    paces = np.where((groups.tokens[:, 4:] >= 0).any(1), _LARGE_GROUP, 1)
    splits, work = -(-groups.ends // sizes) - skipped, (groups.ends - skipped * sizes) * paces
    finest, share = np.where(groups.divisible, splits, 1), work.sum() / width

    def keys_of(pieces: Ints, owners: Ints, bounds: Ints) -> tuple[Ints, Ints, Floats]:
        """The begin, end and cost of items that lie between these `bounds` of their splits."""
        starts, ends = np.minimum((skipped[owners] + bounds) * sizes[owners], groups.ends[owners])
        costs = (ends - starts) * (paces * np.where(pieces > 1, _STORING, 1))[owners] + _ITEM_KEYS
        return np.maximum(starts, groups.begins[owners]), ends, costs

    def even(pieces: Ints) -> _Plan:
        owners, piece = unroll(pieces)
        bounds = splits[owners] * (piece + _BOTH_ENDS) // pieces[owners]
        begins, ends, costs = keys_of(pieces, owners, bounds)
        if len(costs) <= width:
            return _Plan(costs.max(), pieces, owners, begins, ends)
        # Among items of about one cost, the first pieces come first. So groups that share a prefix
        # read it at the same time, and all but one find it in L2.
        order = np.lexsort((-costs, piece, -np.ceil(costs * (8 / costs.max()))))
        rounds = np.append(costs[order], np.zeros(-len(costs) % width)).reshape(-1, width)
        time = (rounds[::2].sum(0) + rounds[1::2, ::-1].sum(0)).max()  # as item_in_round deals
        return _Plan(time, pieces, owners[order], begins[order], ends[order])

    def in_rounds(rounds: int) -> _Plan:
        """The finest even division into at most so many rounds, if there is one."""
        choices = np.minimum(np.ceil(work / (_SLACKS * share / rounds)), finest).astype(np.int32)
        return even(choices[np.argmax(choices.sum(1) <= rounds * width)])

    def tapered() -> _Plan:
        """One large item for each block, and then small ones that level the blocks."""
        large, small = (
            np.maximum(part * share / (sizes * paces), 1).astype(np.int32)
            for part in (_LARGE_PART, _SMALL_PART)
        )
        counts = np.minimum(work // share, splits // large).astype(np.int32)
        left = (splits - counts * large) / large
        more = np.argsort(-left)[: width - counts.sum()]
        counts[more] += left[more] > 0.5
        pieces = counts - np.minimum(counts * large - splits, 0) // small
        owners, piece = unroll(pieces)
        edges = piece + _BOTH_ENDS
        bounds = edges * small[owners] + np.minimum(edges, counts[owners]) * (large - small)[owners]
        begins, ends, costs = keys_of(pieces, owners, bounds)
        order, time = _deal(costs, width)
        return _Plan(time, pieces, owners[order], begins[order], ends[order])

    if finest.sum() <= width:  # each split gets a block
        return even(finest)
    best, item_keys = in_rounds(1), _ITEM_KEYS * -(-len(sizes) // width)
    if share <= _LONG_SHARE or best.time <= _EVEN * max(share, sizes.max()) + item_keys:
        return best
    plans = [best, *map(in_rounds, range(2, min(4, _EXTRA_ITEMS // width) + 1))]
    if groups.divisible.all() and len(sizes) <= width:
        plans.append(tapered())
    fitting = (each for each in plans if len(each.groups) <= len(sizes) + _EXTRA_ITEMS)
    return min(fitting, key=lambda each: each.time, default=best)


def _deal(costs: Floats, width: int) -> tuple[Ints, float]:
    """Gives each round's largest item to the block with the least work so far.

    Returns the order of the list in which item_in_round does that, and the most work of a block.
    """
    rounds, loads = np.full((-(-len(costs) // width), width), -1, np.int32), np.zeros(width)
    by_cost = np.argsort(-costs, kind="stable")
    for number, row in enumerate(rounds):
        items = by_cost[number * width :][:width]
        blocks = np.argsort(loads, kind="stable")[: len(items)]
        row[blocks] = items
        loads[blocks] += costs[items]
    rounds = rounds[:, np.argsort(rounds[-1] < 0, kind="stable")]  # the list has no gaps
    rounds[len(rounds) % 2 :: 2] = rounds[len(rounds) % 2 :: 2, ::-1]
    return rounds.ravel()[: len(costs)], loads.max()


def picked_items(tokens: Ints, rows: Ints, positions: Ints, most_keys: int, width: int) -> Ints:
    """`decode_items` for tokens that see at most `most_keys` picked keys.

    An item has its token's true position, but its splits are those of the keys that it sees.
    """
    items = decode_items(tokens, rows, np.minimum(positions, most_keys - 1), positions, width)
    items[:, 5] = items[:, 3]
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
