"""Sizes a step's prompt chunks by their estimated time, so that other requests keep moving."""

import math

from redline.scheduler.config import SchedulerConfig
from redline.spec.step import PAGE_TOKENS

_RATE = 0.5  # the weight of one step in the running estimate
# With no stream running, a step may take this much longer. A new request then waits for one step.
_ALONE = 2.5
# A step reads all the weights however small it is. So whatever the time, it takes this share of a
# whole chunk while streams run, or that share or so many tokens otherwise.
_LEAST_SHARE, _LEAST_SHARE_ALONE, _LEAST_TOKENS_ALONE = 16, 4, 256
_LEAST_TOKENS_A_ROW = 4  # prompt tokens for each decoding row, so that a large batch delays few
# A first token may have waited for a long step already. So a longer prompt then fills only this
# share of a streams' step beside it.
_FILLER_SHARE = 4
_FIRST_SHARE = 4  # of a whole chunk, beside streams, until a step has been timed
_UNTIMED_SECONDS = 2e-4  # a guess at one token's time, until then


class ChunkTimer:
    """Learns how long prompts take on this device. It changes when tokens come, and never which.

    Work is counted in tokens at the start of a context. A later token counts for more, because
    its attention reads all that came before.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self._config, self._parity = config, config.attention_parity
        self._seconds_per_work: float | None = None

    def work(self, start: int, end: int) -> float:
        return (end - start) * (1 + (start + end) / (2 * self._parity))

    def reach(self, start: int, work: float) -> float:
        """Where a chunk from `start` ends if it holds this much work."""
        if math.isinf(work):
            return work
        weight = 1 + start / self._parity
        return start + 2 * work / (weight + math.sqrt(weight**2 + 2 * work / self._parity))

    def seconds(self, start: int, end: int) -> float:
        return self.work(start, end) * (self._seconds_per_work or _UNTIMED_SECONDS)

    def allowed_work(self, *, streams: bool) -> float:
        config = self._config
        if not config.step_seconds:
            return math.inf
        if self._seconds_per_work is None:
            return config.chunk_tokens / _FIRST_SHARE if streams else math.inf
        return config.step_seconds * (1 if streams else _ALONE) / self._seconds_per_work

    def least_tokens(self, *, streams: bool, rows: int) -> int:
        whole = self._config.chunk_tokens
        if streams:
            return max(whole // _LEAST_SHARE, _LEAST_TOKENS_A_ROW * rows, PAGE_TOKENS)
        return max(whole // _LEAST_SHARE_ALONE, _LEAST_TOKENS_ALONE)

    def observe(self, work: float, seconds: float) -> None:
        """A small step is left out, because most of its time does not depend on its work."""
        usual = min(self.allowed_work(streams=True), self._config.chunk_tokens)
        if seconds > 0 and work >= usual / 2:
            known = self._seconds_per_work or seconds / work
            self._seconds_per_work = known + _RATE * (seconds / work - known)


class ChunkBudget:
    """What is left of one step's prompt tokens, and of its time."""

    def __init__(self, timer: ChunkTimer, tokens: int, grid: int, streams: bool, rows: int) -> None:
        self._timer, self._whole, self._grid = timer, tokens, grid
        self._streams, self._rows = streams, rows
        self._has_first_token = False
        self.tokens, self.work = 0, 0.0  # taken so far

    @property
    def is_spent(self) -> bool:
        return self.tokens >= self._whole

    def end_of(self, start: int, prompt_length: int, length: int) -> int:
        """Where the next chunk of a request with `length` known tokens ends, or `start`."""
        allowed_work = self._timer.allowed_work
        end = self._reach(start, allowed_work(streams=self._streams), self._streams)
        if end < length and self._has_first_token and not self._streams:
            end = self._reach(start, allowed_work(streams=True) / _FILLER_SHARE, True)
        if end >= prompt_length:
            return min(end, length)
        # A chunk ends at a page's end, and if it can, where a snapshot is possible.
        on_grid = end // self._grid * self._grid
        return on_grid if on_grid > start else end // PAGE_TOKENS * PAGE_TOKENS

    def spend(self, start: int, end: int, is_last: bool) -> None:
        self.tokens += end - start
        self.work += self._timer.work(start, end)
        self._has_first_token |= is_last

    def _reach(self, start: int, work: float, streams: bool) -> int:
        timer = self._timer
        timed = timer.reach(start, max(work - self.work, 0))
        least = start + timer.least_tokens(streams=streams, rows=self._rows) - self.tokens
        return int(min(max(timed, least), start + self._whole - self.tokens))
