"""What a run found. Within a format version, keys are only ever added."""

from typing import Annotated, Literal

import msgspec

from redline.lab.records import RunWarning
from redline.lab.verify.buckets import MAX_BATCH
from redline.lab.verify.judging.standard import StandardName

__all__ = [
    "FORMAT_VERSION",
    "Against",
    "Bucket",
    "Finding",
    "Judgement",
    "Level",
    "Result",
    "Server",
    "State",
]

FORMAT_VERSION = 1

State = Literal["clean", "corrupt", "untested"]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Server(msgspec.Struct, frozen=True, kw_only=True):
    base_url: str
    model: str | None = None
    version: str | None = None
    exact: bool = False
    arithmetic: dict[str, str] = {}  # the settings that change its bits


class Judgement(msgspec.Struct, frozen=True, kw_only=True):
    """Noise and tolerance are in nats, and null unless the standard is `margins`."""

    standard: StandardName
    standard_reason: str
    noise: float | None = None
    tolerance: float | None = None
    compared: _Count = 0  # replies in which a fault would have shown
    compared_tokens: _Count = 0
    identical: _Count = 0
    corrupted: _Count = 0
    suspects: _Count = 0  # replies with a defect that may be rounding's


class Against(Judgement, frozen=True, kw_only=True):
    """The idle answers, beside those of another build or configuration."""

    server: Server


class Level(msgspec.Struct, frozen=True, kw_only=True):
    """All the holds at one batch size."""

    target: _Count
    batch: _Count  # that was reached while a probe ran
    bucket: _Count | None  # that holds the target; null past the last
    state: State
    compared: _Count = 0
    compared_tokens: _Count = 0
    agent_turns: _Count = 0
    long_contexts: _Count = 0
    corrupted: _Count = 0
    timeouts: _Count = 0
    errors: _Count = 0
    steps: _Count | None = None
    eager_steps: _Count | None = None


class Bucket(msgspec.Struct, frozen=True):
    size: _Count | None  # null: the batches past the last
    state: State


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    kind: str
    message: str
    batch: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH)]  # the smallest that showed it
    count: _Count = 1  # of replies with this kind
    task: str = ""
    token: _Count | None = None  # the first that is wrong, from 0
    character: _Count | None = None
    symptoms: list[str] = []
    expected: str | None = None  # the text around it
    got: str = ""
    across: bool = False  # between two servers, both idle
    file: str | None = None


class Result(Judgement, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    kind: Literal["verification"] = "verification"
    verdict: Literal["clean", "corrupt", "inconclusive"]
    reasons: list[str] = []  # why it is not clean
    timeouts: _Count = 0
    errors: _Count = 0
    failures: dict[str, _Count] = {}  # the commonest messages
    # One-sided, at 95% confidence.
    corruption_rate_bound: _Share | None = None  # of replies
    token_rate_bound: _Share | None = None

    peak_batch: _Count = 0
    batch_source: str = "estimate"  # or metrics, log, or "log and metrics"
    untested_buckets: list[_Count] = []
    bucket_source: str = ""
    graphs: bool = False
    eager_steps: _Count | None = None
    buckets: Annotated[list[Bucket], msgspec.Meta(max_length=MAX_BATCH + 1)] = []
    levels: Annotated[list[Level], msgspec.Meta(max_length=MAX_BATCH)] = []

    findings: list[Finding] = []
    warnings: list[RunWarning] = []
    against: Against | None = None
    replayed: str | None = None  # the kind of finding that was run again

    server: Server
    api: str = ""
    form: str = ""
    long_context_tokens: _Count = 0
    seed: int | None = None
    started_at: str | None = None
    seconds: float = 0.0
    client_version: str | None = None
