"""Running totals of a log's prefill and decode lines. None of them grows with the log's length."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import NamedTuple

FULL = 0.9  # a cache pool counts as full from this share
TIERS = "device", "host", "disk"
TIER_TOTALS = (*(f"{tier}-{kind}" for kind in ("hit", "evicted") for tier in TIERS), "recomputed")
TIER_CONTENTS = "host-token", "disk-token"
_LARGEST_BATCH = 2**16
_MAX_SPANS = 240
# A DP rank counts as idle after so many seconds without a line, or once each other rank has logged
# so many more.
_IDLE_SECONDS, _IDLE_LINES = 30, 3


class Status(NamedTuple):
    """The figures of one decode line or vLLM status line. A missing figure is None."""

    running: int
    queued: int
    usage: float | None
    state_usage: float | None
    tokens_per_s: float | None
    graphed: bool | None


class RankSum:
    """Adds up the latest line of each data-parallel rank, since each logs only its own figures."""

    def __init__(self) -> None:
        self.ranks: set[int] = set()  # all that have logged
        self._latest: dict[int, tuple[int, int, Status]] = {}
        self._lines = 0

    def add(self, time: int | None, dp_rank: int, status: Status) -> Status:
        """Returns the whole server's requests and rate. The other figures stay this rank's."""
        self.ranks.add(dp_rank)
        self._lines += 1
        self._latest[dp_rank] = self._lines, time or 0, status
        if len(self.ranks) == 1:
            return status
        line, since = self._lines - _IDLE_LINES * len(self.ranks), (time or 0) - _IDLE_SECONDS
        busy = [one for at, then, one in self._latest.values() if at > line and then >= since]
        return status._replace(
            running=sum(one.running for one in busy),
            queued=sum(one.queued for one in busy),
            tokens_per_s=sum(one.tokens_per_s or 0 for one in busy),
        )


@dataclass
class Traffic:
    """Counts and peaks over batch lines. `include` merges by name: a "peak" takes the maximum.

    Queues and rates are totals over the DP ranks. Batches and the cache's usage are one rank's.
    """

    decode_lines: int = 0
    eager_lines: int = 0
    graphed_lines: int = 0
    prefill_lines: int = 0
    eager_prefill_lines: int = 0
    queued_lines: int = 0
    queued_prefill_lines: int = 0
    full_lines: int = 0
    full_state_lines: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    retractions: int = 0
    retracted_requests: int = 0
    accept_lines: int = 0
    accept_lengths: float = 0  # the sum over `accept_lines`
    rate_lines: int = 0
    accept_rates: float = 0
    peak_running: int = 0
    peak_queue: int = 0
    peak_usage: float = 0
    peak_state_usage: float = 0
    peak_tokens_per_s: float = 0
    # Histograms of the decode lines: by batch size, and by throughput rounded to three digits.
    batches: Counter[int] = field(default_factory=Counter)
    eager_batches: Counter[int] = field(default_factory=Counter)
    queued_batches: Counter[int] = field(default_factory=Counter)
    rates: Counter[float] = field(default_factory=Counter)
    input_rates: Counter[float] = field(default_factory=Counter)  # of the prefill lines
    # The sums of Redline's "Cache tiers" lines, in tokens, by the names in `TIER_TOTALS`.
    tier_totals: Counter[str] = field(default_factory=Counter)
    peak_host_tokens: int = 0
    peak_disk_tokens: int = 0

    def add_decode(self, status: Status, total: Status) -> None:
        batch = min(status.running, _LARGEST_BATCH)
        self.decode_lines += 1
        self._add_load(status, total)
        if status.graphed is False:
            self.eager_lines += 1
            self.eager_batches[batch] += 1
        self.graphed_lines += status.graphed is True
        if batch:
            self.batches[batch] += 1
        if status.queued:
            self.queued_lines += 1
            self.queued_batches[batch] += 1
        self.full_lines += (status.usage or 0) >= FULL
        self.full_state_lines += (status.state_usage or 0) >= FULL
        if rate := total.tokens_per_s:
            self.rates[float(f"{rate:.3g}")] += 1
            self.peak_tokens_per_s = max(self.peak_tokens_per_s, rate)

    def add_prefill(self, status: Status, total: Status) -> None:
        self.prefill_lines += 1
        self._add_load(status, total)
        self.eager_prefill_lines += status.graphed is False
        self.queued_prefill_lines += status.queued > 0
        if rate := total.tokens_per_s:
            self.input_rates[float(f"{rate:.3g}")] += 1

    def _add_load(self, status: Status, total: Status) -> None:
        self.peak_running = max(self.peak_running, status.running)
        self.peak_queue = max(self.peak_queue, total.queued)
        self.peak_usage = max(self.peak_usage, status.usage or 0)
        self.peak_state_usage = max(self.peak_state_usage, status.state_usage or 0)

    def add_acceptance(self, length: float, rate: float | None) -> None:
        self.accept_lines += 1
        self.accept_lengths += length
        self.rate_lines += rate is not None
        self.accept_rates += rate or 0

    def include(self, other: "Traffic") -> None:
        for name in (entry.name for entry in fields(self)):
            mine, theirs = getattr(self, name), getattr(other, name)
            if isinstance(mine, Counter):
                mine.update(theirs)
            else:
                setattr(self, name, max(mine, theirs) if "peak" in name else mine + theirs)

    @property
    def accept_length(self) -> float | None:
        return self.accept_lengths / self.accept_lines if self.accept_lines else None

    @property
    def accept_rate(self) -> float | None:
        return self.accept_rates / self.rate_lines if self.rate_lines else None


def median(counts: Iterable[tuple[float, int]]) -> float | None:
    """Returns the lower median of a histogram, given as pairs of a value and its count."""
    ordered = sorted(counts)
    left = sum(count for _, count in ordered) / 2
    for value, count in ordered:
        if (left := left - count) <= 0:
            return value
    return None


class _Span(NamedTuple):
    """One interval of time: how many lines it has, and their sums and peaks."""

    lines: int = 0
    rates: float = 0
    running: float = 0
    peak_queue: int = 0
    peak_usage: float = 0

    def joined(self, other: "_Span") -> "_Span":
        return _Span(
            self.lines + other.lines,
            self.rates + other.rates,
            self.running + other.running,
            max(self.peak_queue, other.peak_queue),
            max(self.peak_usage, other.peak_usage),
        )


class Timeline:
    """Throughput and load over time, in spans of equal length.

    The length doubles whenever there are too many spans. A span without lines is left out.
    """

    def __init__(self) -> None:
        self._seconds = 1
        self._spans: dict[int, _Span] = {}

    def add(self, time: int, total: Status, restart: bool) -> None:
        """`restart` drops the span's earlier totals, which lack a rank that has only now logged."""
        line = _Span(1, total.tokens_per_s or 0, total.running, total.queued, total.usage or 0)
        before = self._spans.get(index := time // self._seconds)
        self._spans[index] = line if restart or not before else before.joined(line)
        if len(self._spans) > _MAX_SPANS:
            self._seconds, self._spans = self._coarser(_MAX_SPANS)

    def rows(self, most: int = _MAX_SPANS) -> list[dict[str, float]]:
        """Returns at most `most` spans. Rates and requests are totals over the DP ranks."""
        seconds, spans = self._coarser(most)
        return [
            {
                "time": index * seconds,
                "seconds": seconds,
                "tokens_per_s": round(span.rates / span.lines, 2),
                "running": round(span.running / span.lines, 2),
                "peak_queue": span.peak_queue,
                "peak_usage": span.peak_usage,
            }
            for index, span in sorted(spans.items())
        ]

    def _coarser(self, most: int) -> tuple[int, dict[int, _Span]]:
        factor = 1
        while len({index // factor for index in self._spans}) > max(most, 2):
            factor *= 2
        joined: dict[int, _Span] = {}
        for index, span in self._spans.items():
            joined[index // factor] = span.joined(joined.get(index // factor, _Span()))
        return self._seconds * factor, joined
