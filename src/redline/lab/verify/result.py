"""The result of a verification, as it is stored. Within a format version, keys are only added."""

from typing import Annotated, Literal

import msgspec

from redline.lab.records import RunWarning
from redline.lab.verify.buckets import MAX_BATCH
from redline.lab.verify.judging.standard import StandardName

FORMAT_VERSION = 1

State = Literal["clean", "corrupt", "untested"]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Server(msgspec.Struct, frozen=True, kw_only=True):
    """The server that was tested."""

    base_url: str
    model: str | None = None
    version: str | None = None
    exact: bool = False
    arithmetic: dict[str, str] = {}  # what must be equal for another server's bits to match


class Judgement(msgspec.Struct, frozen=True, kw_only=True):
    """The standard that was applied, and the counts of answers under it.

    `noise` and `tolerance` are in nats, and are null unless the standard is `margins`.
    """

    standard: StandardName
    standard_reason: str
    noise: float | None = None
    tolerance: float | None = None
    compared: _Count = 0  # answers in which a fault would have been noticed
    compared_tokens: _Count = 0
    identical: _Count = 0
    corrupted: _Count = 0
    suspects: _Count = 0  # answers with a defect that rounding may explain


class Against(Judgement, frozen=True, kw_only=True):
    """The comparison of the idle answers with those of another build or configuration."""

    server: Server


class Level(msgspec.Struct, frozen=True, kw_only=True):
    """The totals of all trials at one target batch size."""

    target: _Count
    batch: _Count  # the batch that was really reached while a probe ran
    bucket: _Count | None  # the target's bucket, or null if it exceeds them all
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
    size: _Count | None  # null stands for all batches above the last bucket
    state: State


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """One kind of fault, with its example from the smallest batch."""

    kind: str
    message: str
    batch: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH)]  # the smallest that showed it
    count: _Count = 1  # how many answers had this kind of fault
    task: str = ""
    token: _Count | None = None  # the position of the first wrong token, from 0
    character: _Count | None = None
    symptoms: list[str] = []
    expected: str | None = None  # the reference's text around that position
    got: str = ""
    across: bool = False  # True if it was found between two idle servers
    file: str | None = None


class Result(Judgement, frozen=True, kw_only=True):
    """The document that --json prints, -o saves and `redline report` reads."""

    format_version: int = FORMAT_VERSION
    kind: Literal["verification"] = "verification"
    verdict: Literal["clean", "corrupt", "inconclusive"]
    reasons: list[str] = []  # why it is not clean
    timeouts: _Count = 0
    errors: _Count = 0
    failures: dict[str, _Count] = {}  # the commonest error messages, with their counts
    # These are one-sided upper bounds at 95% confidence.
    corruption_rate_bound: _Share | None = None  # the share of answers that are corrupt
    token_rate_bound: _Share | None = None

    peak_batch: _Count = 0
    batch_source: str = "estimate"  # or "metrics", "log", or "log and metrics"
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
