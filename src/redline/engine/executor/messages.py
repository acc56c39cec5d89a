"""What crosses between the core and a rank. It is typed MessagePack, and nothing is pickled."""

from typing import Literal

import msgspec

from redline.spec.messages import Failed, Profiled, ProfilerBusy, Ready, StartProfile, StopProfile
from redline.spec.shape import ModelShape
from redline.spec.step import Ints, Step, StepResult
from redline.worker.config import WorkerConfig


class Seat(msgspec.Struct):
    """What only a rank's own machine knows. The rank is given it as it starts."""

    folder: bytes
    device: str
    neighbours: int  # the ranks on this machine, itself included
    interface: str  # on which it meets the other ranks
    log_level: str


class Join(msgspec.Struct, tag=True):
    """The first message for a rank of another machine. Its last four must be node 0's too."""

    rank: int
    cache_tokens: int  # that its machine has room for
    version: str
    shape: ModelShape
    settings: dict[str, str]
    weights: str  # their digest; empty for dummy weights, which follow node 0's seed


class Begin(msgspec.Struct, tag=True):
    config: WorkerConfig  # but for what `Seat` has
    backend: Literal["symmetric", "nccl", "gloo"] | None  # None: a probe chooses
    store_host: str
    store_port: int


class Run(msgspec.Struct, tag=True):
    """Answered by `Done`. With masked reads, first by `Drafted`, and then it waits for `Draw`."""

    step: Step


class Drafted(msgspec.Struct, tag=True):
    drafts: Ints


class Draw(msgspec.Struct, tag=True):
    masks: Ints


class Done(msgspec.Struct, tag=True):
    result: StepResult | None  # from the one rank that speaks for its cache


class Inquire(msgspec.Struct, tag=True):
    """Answered at once by `Standing`, even while a step is stuck."""


class Standing(msgspec.Struct, tag=True):
    waiting: bool  # for other ranks, in an exchange
    collectives: int
    sent_bytes: int


class Located(msgspec.Struct, tag=True):
    """Before `Ready`, in either half of a pair. This and the next three are as a `Porter`'s."""

    address: bytes


class Pull(msgspec.Struct, tag=True):
    number: int
    address: bytes
    sources: Ints
    targets: Ints


class Pulled(msgspec.Struct, tag=True):
    errors: dict[int, str]


class Forget(msgspec.Struct, tag=True):
    address: bytes


class Stranded(msgspec.Struct, tag=True):
    """As `Failed`, where the cause is likely to be with another rank."""

    message: str


ToRank = Begin | Run | Draw | Inquire | Pull | Forget | StartProfile | StopProfile | Failed
FromRank = (
    Join
    | Ready
    | Drafted
    | Done
    | Standing
    | Located
    | Pulled
    | Profiled
    | ProfilerBusy
    | Failed
    | Stranded
)
