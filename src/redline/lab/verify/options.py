"""The settings of one verification."""

from dataclasses import dataclass, field
from typing import Any

from redline.lab.client.workload import check_ranges
from redline.lab.verify.buckets import MAX_BATCH
from redline.lab.verify.judging.standard import StandardName
from redline.spec.errors import SettingError

_RANGES: dict[str, tuple[float, float]] = {
    "max_concurrency": (1, MAX_BATCH),
    "duration": (1, 10**7),
    "request_timeout": (0.001, 10**6),
    "tokens": (1, 10**9),
    "conversations": (1, 256),
    "long_context": (0, 2**20),
    "tolerance": (0.000001, 1000),
    "seed": (0, 2**53),
}
_LONGEST_WAIT = 300


@dataclass(frozen=True, kw_only=True)
class Options:
    """The validated flags of `redline verify`. Each field is the flag of the same name."""

    max_concurrency: int | None = None
    duration: float = 600
    request_timeout: float | None = None
    tokens: int = 10_000  # a fault in one token of 1,000 then escapes one run in 22,000
    conversations: int = 8
    long_context: int | None = None
    buckets: tuple[int, ...] = ()
    server_log: str | None = None
    standard: StandardName | None = None
    tolerance: float | None = None
    keep_cache: bool = False
    seed: int | None = None
    extra_request_body: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_ranges(self, _RANGES)
        if not all(1 <= size <= MAX_BATCH for size in self.buckets):
            raise SettingError(f"--buckets takes sizes from 1 to {MAX_BATCH:,}")
        body = self.extra_request_body
        if body.get("temperature") or body.get("sampling_params", {}).get("temperature"):
            raise SettingError(
                "--extra-request-body may set no temperature: answers must be greedy"
            )

    @property
    def timeout(self) -> float:
        return self.request_timeout or min(self.duration / 2, _LONGEST_WAIT)
