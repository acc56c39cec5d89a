"""The messages between the core and a rank. They are typed MessagePack, and nothing is pickled."""

from enum import IntEnum
from typing import Literal

import msgspec

from redline.spec.copies import CopyResults, PageCopy, TierContents
from redline.spec.messages import Failed, Profiled, ProfilerBusy, Ready, StartProfile, StopProfile
from redline.spec.parallel import RankInfo
from redline.spec.shape import ModelShape
from redline.spec.step import Ints, Masks, Step, StepResult
from redline.worker.config import TierConfig, WorkerConfig


class LocalRankConfig(msgspec.Struct):
    """What only a rank's own machine knows. The rank reads it from standard input as it starts."""

    folder: bytes
    device: str
    local_ranks: int  # how many ranks this machine has, this one included
    interface: str  # the network interface that reaches the other ranks
    log_level: str
    tiers: TierConfig | None


class Join(msgspec.Struct, tag=True):
    """Introduces a rank of another node. Its last four fields must equal node 0's."""

    rank: int
    cache_tokens: int  # the KV cache that its machine has memory for
    version: str
    shape: ModelShape
    settings: dict[str, str]
    weights: str  # their digest; empty for dummy weights, which follow node 0's seed


class Connect(msgspec.Struct):
    """How a rank reaches the others."""

    library: Literal["nccl", "gloo"]
    store_host: str
    store_port: int
    peer_access: bool  # False after a start with it has failed


class LoadModel(msgspec.Struct, tag=True):
    config: WorkerConfig  # its folder, device and tiers are replaced by the `LocalRankConfig`'s
    connect: Connect
    backend: Literal["symmetric", "host", "nccl", "gloo"] | None  # of small sums; None: the best


class CheckLinks(msgspec.Struct, tag=True):
    """Comes in place of `LoadModel`, and is answered by `LinkResults`."""

    rank: RankInfo
    connect: Connect
    hidden: int


class BackendResult(msgspec.Struct):
    name: str
    microseconds: dict[int, float]  # of a sum with its norm, by the number of tokens
    problem: str | None = None
    is_broken: bool = False  # it was available, but gave wrong bits or none


class LinkResults(msgspec.Struct, tag=True):
    latency_us: float  # this and the rates are the library's
    all_gather_gb_s: float
    all_to_all_gb_s: float
    warning: str | None
    backends: list[BackendResult]  # the library first
    backend: str  # the one that a server would choose


class Stage(IntEnum):
    """The parts of a rank's start-up, in order."""

    IMPORTS = 0
    DEVICE = 1
    JOIN = 2
    EXCHANGE = 3
    PROBE = 4
    WEIGHTS = 5
    WARM_UP = 6


class Entered(msgspec.Struct, tag=True):
    stage: Stage


class RunStep(msgspec.Struct, tag=True):
    """Answered by `StepDone`.

    A step with grammar masks is first answered by `Drafts`, and then waits for `SampleWithMasks`.
    """

    step: Step


class Drafts(msgspec.Struct, tag=True):
    drafts: Ints


class SampleWithMasks(msgspec.Struct, tag=True):
    masks: Masks


class StepDone(msgspec.Struct, tag=True):
    result: StepResult | None  # only one worker of each DP rank sends it


class GetStatus(msgspec.Struct, tag=True):
    """Answered at once by `Status`, even while a step is stuck."""


class Status(msgspec.Struct, tag=True):
    waiting: bool  # it is in a collective, waiting for other ranks
    collectives: int  # started so far
    sent_bytes: int
    awaited: list[int]  # the ranks whose parts of a sum its GPU waits for


class NixlAddress(msgspec.Struct, tag=True):
    """Sent before `Ready` by each rank of a prefill or decode server."""

    address: bytes


class Pull(msgspec.Struct, tag=True):
    """Calls `KvTransfer.pull`. Answered by `Pulled` once the copy has ended."""

    number: int
    address: bytes
    sources: Ints
    targets: Ints


class Pulled(msgspec.Struct, tag=True):
    errors: dict[int, str]  # by the pull's number; empty where it succeeded


class Forget(msgspec.Struct, tag=True):
    """Calls `KvTransfer.forget`."""

    address: bytes


class Copied(msgspec.Struct, tag=True):
    """Answers `PageCopy`. A rank with a host cache sends its `TierContents` before `Ready`."""

    results: CopyResults


class PeerFailed(msgspec.Struct, tag=True):
    """A rank's last message when a collective has failed, so the cause is likely another rank."""

    message: str


ToRank = (
    LoadModel
    | CheckLinks
    | RunStep
    | SampleWithMasks
    | GetStatus
    | Pull
    | Forget
    | PageCopy
    | StartProfile
    | StopProfile
    | Failed
)
FromRank = (
    Join
    | Entered
    | LinkResults
    | Ready
    | Drafts
    | StepDone
    | Status
    | NixlAddress
    | Pulled
    | TierContents
    | Copied
    | Profiled
    | ProfilerBusy
    | Failed
    | PeerFailed
)
