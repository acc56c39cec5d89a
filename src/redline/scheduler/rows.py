"""The running requests as columns, so that a step costs no Python per request."""

import numpy as np
from numpy.typing import NDArray

from redline.scheduler.request import Request
from redline.spec.cost.memory import pages_for
from redline.spec.step import PAGE_TOKENS, Ints

Indices = NDArray[np.intp]  # NumPy converts any other type each time that it indexes


class Rows:
    """Each running request holds one row, which is its index into these arrays and the device's.

    Only the scheduler changes them. A result counts only if its row's `epoch` is still the one that
    the step was planned with, since the row may have passed to another request.
    """

    def __init__(self, rows: int, pages: int, context: int, vocab: int, state: int) -> None:
        self.requests: dict[int, Request] = {}  # by row, oldest first
        self._vacant = list(range(rows - 1, -1, -1))

        self.ids = np.zeros(rows, np.int64)
        self.epoch = np.zeros(rows, np.int64)  # rises when a request leaves the row
        self.last_step = np.zeros(rows, np.int64)  # the number of the last step with this row
        self.planned = np.zeros(rows, np.int32)  # positions cached once all steps in flight end
        self.known = np.zeros(rows, np.int32)  # tokens that the host has seen, prompt included
        self.limit = np.zeros(rows, np.int32)  # Request.limit
        self.decoding = np.zeros(rows, np.bool_)  # the next input is the device's last sample
        self.wants_scores = np.zeros(rows, np.bool_)
        self.masked = np.zeros(rows, np.bool_)  # the request has a grammar
        self.masked_count = 0
        self.paced = np.zeros(rows, np.bool_)  # its masks are slow, so it gets no drafts
        self.page_count = np.zeros(rows, np.int32)
        self.table = np.zeros((rows, pages_for(context)), np.int32)
        self.state = np.zeros((rows, state), np.int32)  # the pages of each row's recurrent state

        # By cache slot, the token that was sampled after that position. A new token has no slot of
        # its own yet, but the position before it has one, in a page that no other request writes.
        self._sampled = np.zeros(pages * PAGE_TOKENS, np.int32)
        # By token id, how many running requests have it as a stop token.
        self._stop_counts = np.zeros(vocab, np.int32)

    @property
    def full(self) -> bool:
        return not self._vacant

    def enter(self, request: Request, pages: Ints, state: Ints, cached: int) -> None:
        row = request.row = self._vacant.pop()
        self.requests[row] = request
        self.ids[row] = request.id
        self.planned[row] = cached
        self.known[row] = len(request.tokens)
        self.limit[row] = request.limit
        self.wants_scores[row] = request.wants_scores
        self.masked[row] = bool(request.sampling.grammar)
        self.masked_count += bool(request.sampling.grammar)
        self.page_count[row] = len(pages)
        self.table[row, : len(pages)] = pages
        self.state[row] = state
        self._count_stops(request, 1)

    def leave(self, request: Request) -> tuple[Ints, Ints]:
        """Frees the request's row. Returns its KV pages, and those of its state."""
        row, request.row = request.row, -1
        pages = self.table[row, : self.page_count[row]].copy(), self.state[row].copy()
        del self.requests[row]
        self._vacant.append(row)
        self.epoch[row] += 1
        self.decoding[row] = self.paced[row] = False
        self.masked_count -= bool(request.sampling.grammar)
        self.limit[row] = self.page_count[row] = 0
        self._count_stops(request, -1)
        return pages

    def append_pages(self, rows: Indices, pages: Ints) -> Ints:
        """Gives each row one more page. Returns the entries for `Step.new_pages`."""
        indices = self.page_count[rows]
        self.table[rows, indices] = pages
        self.page_count[rows] = indices + 1
        return np.stack([rows, indices, pages], axis=1, dtype=np.int32)

    def longest_waiting(self, rows: Indices, count: int) -> Indices:
        """The `count` rows that have waited longest for a step, sorted by row."""
        return np.sort(rows[np.argsort(self.last_step[rows], kind="stable")[:count]])

    def pages_wanted(self, lookahead: int) -> int:
        """The new pages needed if every request generates up to `lookahead` more tokens."""
        reach = np.minimum(np.maximum(self.planned, self.known) + lookahead, self.limit)
        return int(np.maximum(-(-reach // PAGE_TOKENS) - self.page_count, 0).sum())

    def record(self, rows: Indices, positions: Ints, tokens: Ints) -> None:
        """Stores the tokens that were sampled after `positions`, which rise within a row."""
        self._sampled[self._slots(rows, positions)] = tokens
        self.known[rows] = positions + 2

    def newest(self, rows: Indices) -> Ints:
        """The token that each row sampled last."""
        return self._sampled.take(self._slots(rows, self.known[rows] - 2))

    def tokens_of(self, request: Request) -> Ints:
        """The prompt and all that has been generated."""
        positions = np.arange(len(request.tokens) - 1, self.known[request.row] - 1)
        generated = self._sampled.take(self._slots(request.row, positions))
        return np.concatenate([request.tokens, generated])

    def may_stop(self, tokens: Ints) -> NDArray[np.bool_]:
        """Which tokens would stop some running request, though perhaps not their own."""
        return self._stop_counts.take(tokens) > 0

    def _slots(self, rows: Indices | int, positions: Ints) -> Indices:
        indices = positions // PAGE_TOKENS
        pages = self.table.take(rows * self.table.shape[1] + indices)
        return (pages - indices).astype(np.intp) * PAGE_TOKENS + positions

    def _count_stops(self, request: Request, change: int) -> None:
        for token in request.sampling.stop_ids:
            if 0 <= token < len(self._stop_counts):
                self._stop_counts[token] += change
