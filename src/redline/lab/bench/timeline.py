"""A run's requests as arrays: when each was sent, and when each of its tokens came."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from redline.lab.client.load import Outcome

Floats = NDArray[np.float64]


class Timeline:
    """A run's timings as NumPy arrays, from which the metrics and warnings are computed.

    Each array has one entry for each successful request, in the order of sending. Times are in
    seconds from the first request.
    """

    def __init__(
        self, outcomes: Sequence[Outcome], count_tokens: Callable[[str], int] | None = None
    ) -> None:
        self.outcomes = sorted(outcomes, key=lambda each: each.sent)
        origin = self.outcomes[0].sent
        self.duration = max(max(each.ended for each in outcomes) - origin, 1e-9)
        self.successes = good = [each for each in self.outcomes if each.error is None]
        self.due = np.array([each.due - origin for each in good])
        self.sent = np.array([each.sent - origin for each in good])
        self.ended = np.array([each.ended - origin for each in good])
        self.inputs = np.array([each.prompt_tokens or each.prompt_estimate for each in good], int)
        self.retokenized = [count_tokens(each.text) for each in good] if count_tokens else None
        # Without the server's count, use the tokenizer's or the chunks. Never use max_tokens, since
        # the server may have stopped early.
        fallback = self.retokenized or [0] * len(good)
        self.outputs = np.array(
            [e.output_tokens or n or e.counts[-1] for e, n in zip(good, fallback, strict=True)], int
        )
        # A request's curve is the times at which tokens arrived, and the total at each time.
        self.curves = [_curve(e, n, origin) for e, n in zip(good, self.outputs, strict=True)]
        self.first = np.array([times[0] for times, _ in self.curves])
        self.ttft = self.first - self.sent
        self.e2e = self.ended - self.sent
        # `paced` marks the replies that came in several pieces. Only those show a time per token.
        self.paced = np.array([len(times) > 1 for times, _ in self.curves], bool)
        self.tpot = (self.ended - self.first) / np.maximum(self.outputs - 1, 1)

    @property
    def first_wave(self) -> NDArray[np.bool_]:
        """A mask of the requests that were sent before any request had ended."""
        return self.sent < self.ended.min()

    @property
    def peak_in_flight(self) -> int:
        sent = [each for each in self.outcomes if each.was_sent]
        return most_at_once(np.array([e.sent for e in sent]), np.array([e.ended for e in sent]))

    def token_gaps(self) -> list[Floats]:
        """Returns each request's gaps between tokens. A gap that brought n tokens is split in n."""
        steps = ((np.diff(times), np.diff(counts)) for times, counts in self.curves)
        return [np.repeat(gaps / tokens, tokens) for gaps, tokens in steps]

    def tokens_by(self, moments: Floats) -> Floats:
        """Returns the total output tokens at each of these ascending times.

        The tokens of an arrival are spread evenly over the gap before it.
        """
        partial, whole = np.zeros(len(moments)), np.zeros(len(moments) + 1)
        for times, counts in self.curves:
            low, high = np.searchsorted(moments, (times[0], times[-1]))
            partial[low:high] += np.interp(moments[low:high], times, counts)
            whole[high] += counts[-1]
        return partial + np.cumsum(whole)[:-1]


def most_at_once(starts: Floats, ends: Floats) -> int:
    """Returns the largest number of these intervals that overlap."""
    starts = np.sort(starts)
    over = np.searchsorted(np.sort(ends), starts, side="right")
    return int((np.arange(1, len(starts) + 1) - over).max(initial=0))


def _curve(outcome: Outcome, tokens: int, origin: float) -> tuple[Floats, NDArray[np.int64]]:
    """If the chunks carried no counts, the final count is spread evenly over them."""
    counts = np.asarray(outcome.counts)
    counts = np.ceil(counts * tokens / counts[-1] - 1e-9).astype(np.int64)
    grew = np.diff(counts, prepend=0) > 0
    return np.asarray(outcome.arrivals)[grew] - origin, counts[grew]
