"""What a log says about one start of a server, from its launch until it stopped or crashed."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redline.lab.io.json_lines import positive_int
from redline.lab.logs.traffic import TIER_CONTENTS, TIER_TOTALS, RankSum, Traffic
from redline.spec.buckets import bucket_of, buckets


class Event(NamedTuple):
    line: int
    time: int | None
    text: str


@dataclass
class Start:
    """One start of a server. `LogReader` fills it in, and times are seconds on its `Clock`."""

    number: int
    line: int
    engine: str | None = None  # "redline", "sglang" or "vllm"
    version: str | None = None
    began: int | None = None
    ready: Event | None = None
    stopped: Event | None = None  # a requested stop
    crash: Event | None = None
    error: Event | None = None  # the last exception that the server survived
    errors: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)  # without secrets
    # SGLang 1.0 prints all its arguments as a dict, and vLLM only those that were given.
    arguments_as_dict: bool = False
    limits: dict[str, int] = field(default_factory=dict)  # named as in the scheduler's line
    # The settings that Redline ignored or limited, each with its source, requested value and
    # reason.
    changes: dict[str, tuple[str, str | None, str]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # other facts from start-up lines
    graph_buckets: list[int] = field(default_factory=list)
    # The rank prefix whose lines count, for each kind of line and DP rank.
    reporting_ranks: dict[tuple[str, int], str] = field(default_factory=dict)
    traffic: Traffic = field(default_factory=Traffic)
    sums: dict[str, RankSum] = field(default_factory=lambda: defaultdict(RankSum))  # by line kind
    tier_lines: dict[int, dict[str, int]] = field(default_factory=dict)  # each DP rank's latest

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

    @property
    def never_ready(self) -> bool:
        """Whether start-up began but never ended. Only a server's first node reports ready."""
        is_worker = self.arguments.get("node_rank") or self.arguments.get("headless")
        return bool(self.arguments or "stage" in self.facts) and not (self.has_served or is_worker)

    @property
    def dp_ranks(self) -> int:
        named = self.number_of("dp_size", "data_parallel_size"), self.number_of("attn_dp_size")
        return max([1, *filter(None, named), *(len(one.ranks) for one in self.sums.values())])

    @property
    def running_limit(self) -> int | None:
        """The most requests that one DP rank runs. SGLang's flag is for all attention groups."""
        limit = self.number_of("max_running_requests", "max_num_seqs")
        grouped = self.arguments.get("enable_dp_attention") or self.number_of("attn_dp_size")
        is_total = grouped and self.engine == "sglang" and "max_running_requests" not in self.limits
        return limit // self.dp_ranks if limit and is_total else limit

    def add_tiers(self, dp_rank: int, figures: dict[str, int]) -> None:
        """Takes a "Cache tiers" line, whose counts are its DP rank's totals since the start."""
        before, traffic = self.tier_lines.get(dp_rank, {}), self.traffic
        self.tier_lines[dp_rank] = figures
        traffic.tier_totals.update({n: figures[n] - before.get(n, 0) for n in TIER_TOTALS})
        host, disk = (
            sum(line[name] for line in self.tier_lines.values()) for name in TIER_CONTENTS
        )
        traffic.peak_host_tokens = max(traffic.peak_host_tokens, host)
        traffic.peak_disk_tokens = max(traffic.peak_disk_tokens, disk)

    def number_of(self, *names: str) -> int | None:
        """Returns the first of these limits or arguments that is a positive integer."""
        values = (source.get(name) for source in (self.limits, self.arguments) for name in names)
        return next(filter(positive_int, values), None)

    @property
    def buckets(self) -> list[int]:
        """The batch sizes of the decode graphs. Redline logs none, so they come from a setting."""
        if self.engine == "redline" and (most := self.number_of("cuda_graph_max_bs")):
            fine = (self.number_of("tp_size") or 1) > 1
            return buckets(bucket_of(most, fine=fine), fine=fine)
        return self.graph_buckets

    def bucket_lines(self) -> Counter[int]:
        """Counts decode lines by the graph that their batch was padded to.

        vLLM's graph sizes count tokens, so under speculation a request takes several.
        """
        tokens = 1 + self.facts.get("drafts", 0) if self.engine == "vllm" else 1
        counts: Counter[int] = Counter()
        sizes = self.buckets
        for batch, lines in (self.traffic.batches - self.traffic.eager_batches).items():
            if size := next((size for size in sizes if size >= batch * tokens), None):
                counts[size] += lines
        return counts
