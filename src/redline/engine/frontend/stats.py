"""Running totals of the requests served, cheap enough to keep for every token."""

from bisect import bisect_left
from dataclasses import dataclass, field

from redline.engine.acceptance import Acceptance

_SECONDS = tuple(
    round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 4, 6, 8)
)


class Histogram:
    """Counts of durations. `counts[i]` is for those up to `bounds[i]`; the last is for the rest."""

    bounds = _SECONDS

    def __init__(self) -> None:
        self.counts = [0] * (len(_SECONDS) + 1)
        self.total = 0.0

    def add(self, seconds: float, parts: int = 1) -> None:
        """Counts `parts` equal durations that took `seconds` together."""
        self.counts[bisect_left(_SECONDS, seconds / parts)] += parts
        self.total += seconds


@dataclass
class RequestStats:
    requests: int = 0
    aborted: int = 0
    failed: int = 0  # sequences that the engine could not finish, such as on NaN
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    acceptance: Acceptance = field(default_factory=Acceptance)
    queue_time: Histogram = field(default_factory=Histogram)
    first_token_time: Histogram = field(default_factory=Histogram)
    inter_token_time: Histogram = field(default_factory=Histogram)
    delivery_time: Histogram = field(default_factory=Histogram)
    request_time: Histogram = field(default_factory=Histogram)

    @property
    def cache_hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)
