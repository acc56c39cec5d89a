"""One life of a server, as its log tells it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redline.lab.logs.traffic import Traffic

__all__ = ["Event", "Start"]


class Event(NamedTuple):
    line: int
    time: int | None
    text: str


@dataclass
class Start:
    number: int
    line: int
    engine: str | None = None  # "redline", "sglang" or "vllm"
    version: str | None = None
    began: int | None = None
    ready: Event | None = None
    stopped: Event | None = None  # on purpose
    crash: Event | None = None
    error: Event | None = None  # the last exception that the server outlived
    errors: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)  # without secrets
    arguments_as_dict: bool = False  # as SGLang prints them from 1.0
    limits: dict[str, int] = field(default_factory=dict)  # under the scheduler line's names
    # Redline's own lines about settings, by name: the source, what was asked, and the reason.
    changes: dict[str, tuple[str, str | None, str]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # whatever else start-up said
    graph_buckets: list[int] = field(default_factory=list)
    reporting_ranks: dict[tuple[str, int], str] = field(
        default_factory=dict
    )  # see `LogReader._is_reporting_rank`
    traffic: Traffic = field(default_factory=Traffic)

    @property
    def model(self) -> str | None:
        name = self.arguments.get("model_path") or self.arguments.get("model")
        return name if isinstance(name, str) else None

    @property
    def has_served(self) -> bool:
        return bool(self.ready or self.traffic.decode_lines or self.traffic.prefill_lines)

    @property
    def has_ended(self) -> bool:
        return bool(self.stopped or self.crash)

    def number_of(self, *names: str) -> int | None:
        """The first of these limits or arguments that is a positive integer."""
        values = (source.get(name) for source in (self.limits, self.arguments) for name in names)
        return next((value for value in values if type(value) is int and 0 < value < 2**53), None)

    @property
    def buckets(self) -> list[int]:
        """The sizes of the decode graphs. Redline's are not logged, but follow from a setting."""
        if self.engine == "redline" and (most := self.number_of("cuda_graph_max_bs")):
            return [1 << bits for bits in range((most - 1).bit_length() + 1)]
        return self.graph_buckets

    def bucket_lines(self) -> Counter[int]:
        """Decode lines by the graph that their batch was padded to. vLLM's sizes are tokens."""
        tokens = 1 + self.facts.get("drafts", 0) if self.engine == "vllm" else 1
        counts: Counter[int] = Counter()
        sizes = self.buckets
        for batch, lines in (self.traffic.batches - self.traffic.eager_batches).items():
            if size := next((size for size in sizes if size >= batch * tokens), None):
                counts[size] += lines
        return counts
