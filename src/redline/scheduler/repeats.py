"""Notices when a request repeats its own earlier text, as it does in a file edit."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from redline.spec.step import COPY_MATCH, MAX_DRAFTS, Ints

_Indices = NDArray[np.intp]
_Hashes = NDArray[np.uint64]

_MOST_TABLE_BITS = 18  # at 100,000 tokens, later n-grams have displaced about one in six
_RECENT = MAX_DRAFTS + COPY_MATCH  # a step's tokens for one row, and the n-gram's start before them
_BACK = np.arange(1 - COPY_MATCH, 1)
_FACTORS = np.random.default_rng(0).integers(2**64, size=COPY_MATCH + 1, dtype=np.uint64) | 1
_SHIFT = 48  # a hash's top bits are its tag, and the next ones its place in the table


class Repeats:
    """Keeps a hash table of each row's n-grams of `COPY_MATCH` tokens, for the scheduler.

    The answer is a guess, which only decides how many draft slots a request gets. The worker finds
    the repeat itself. A row counts as repeating if it had such an n-gram before,
    and one of its last `patience` tokens ends it again.
    """

    def __init__(self, rows: int, context: int, patience: int) -> None:
        self._bits, self._patience = min((4 * context).bit_length(), _MOST_TABLE_BITS), patience
        self._tags = np.zeros((rows, 1 << self._bits), np.uint16)
        # Each admission has its own salt, so a table need not be cleared.
        self._salts, self._admissions = np.zeros(rows, np.uint64), 0
        self._recent = np.zeros((rows, _RECENT), np.uint64)  # position p is at p % _RECENT
        self._until = np.zeros(rows, np.int32)

    def enter(self, row: int, tokens: Ints) -> None:
        self._admissions += 1
        self._salts[row], self._until[row] = self._admissions, 0
        last = np.arange(len(tokens) - COPY_MATCH, len(tokens))
        self._recent[row, last % _RECENT] = tokens[np.maximum(last, 0)]
        if len(tokens) >= COPY_MATCH:
            ngrams = sliding_window_view(tokens.astype(np.uint64), COPY_MATCH)
            places, tags = self._hash(ngrams, self._salts[row : row + 1])
            self._tags[row, places] = tags

    def record(self, rows: _Indices, positions: Ints, tokens: Ints) -> None:
        """Takes new tokens with their own positions, which rise within a row."""
        self._recent[rows, positions % _RECENT] = tokens
        ngrams = self._recent[rows[:, None], (positions[:, None] + _BACK) % _RECENT]
        places, tags = self._hash(ngrams, self._salts[rows])
        seen = self._tags[rows, places] == tags
        self._tags[rows, places] = tags
        self._until[rows[seen]] = positions[seen] + self._patience

    def of(self, rows: _Indices, known: Ints) -> NDArray[np.bool_]:
        """Which of these rows, with `known` tokens each, are repeating."""
        return known <= self._until[rows]

    def _hash(self, ngrams: _Hashes, salts: _Hashes) -> tuple[_Indices, NDArray[np.uint16]]:
        hashes = ngrams @ _FACTORS[1:] + salts * _FACTORS[0]
        places = (hashes >> _SHIFT - self._bits).astype(np.intp) & (1 << self._bits) - 1
        return places, (hashes >> _SHIFT).astype(np.uint16)
