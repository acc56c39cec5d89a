"""What crosses between the front end (HTTP, text) and the core (scheduler, worker).

Each message is MessagePack behind its length as four little-endian bytes. Nothing is pickled.
"""

from typing import Literal

import msgspec

from redline.spec.sampling import Sampling

MAX_PROFILE_STEPS = 500
PROFILER_BUSY_SECONDS = 120.0


class Bootstrap(msgspec.Struct, frozen=True):
    """The router's pairing of a request's prefill and decode: the prefill server, and an id."""

    host: str
    port: int
    room: int


class Submit(msgspec.Struct, tag=True):
    """Starts one sequence."""

    request: int  # chosen by the front end, never reused
    prompt: bytes  # int32 token ids
    sampling: Sampling
    bootstrap: Bootstrap | None = None
    call: int | None = None  # the same for all the sequences of one call
    # On the socket only: the fields of `sampling` that are left out because they equal those of the
    # `Submit` before. An empty prompt likewise stands for that one's.
    repeats: tuple[str, ...] = ()


class Pixels(msgspec.Struct, tag=True):
    """A scaled image in RGB. It goes ahead of its `Submit`, or answers `WantPixels`."""

    key: bytes  # see `image_key`
    pixels: bytes  # empty if the request that was asked has ended


class WantPixels(msgspec.Struct, tag=True):
    """The core must encode this image of a request's prompt, and does not have it."""

    key: bytes
    request: int
    number: int


class Abort(msgspec.Struct, tag=True):
    """The front end has forgotten this request, and ignores anything more about it."""

    request: int


class Flush(msgspec.Struct, tag=True):
    """Empty the prefix cache, unless requests remain. Answered by `Flushed`."""


class Ping(msgspec.Struct, tag=True):
    """Checks that an idle core is alive. It answers with a `StepOutputs` of just its load."""


class StartProfile(msgspec.Struct, tag=True):
    """Answered by `Profiled`, like `StopProfile`."""

    root: str  # `--profile-dir`; nothing is written outside it
    path: str  # the trace's file
    skipped_steps: int = 0
    steps: int = MAX_PROFILE_STEPS  # the profiler stops by itself after so many
    cpu: bool = True
    gpu: bool = True
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(msgspec.Struct, tag=True):
    pass


class Profiled(msgspec.Struct, tag=True):
    refusal: str = ""


class ProfilerBusy(msgspec.Struct, tag=True):
    """The profiler is starting or writing a trace, so no step runs; or it has finished that.

    Watchdogs do not count that time, up to `PROFILER_BUSY_SECONDS`.
    """

    is_busy: bool


class Ready(msgspec.Struct, tag=True):
    """The model is loaded and every kernel is compiled. Sizes are in bytes."""

    weight_bytes: int
    cache_bytes: int
    graph_bytes: int
    graph_buckets: tuple[int, ...]
    collective_backend: str | None = None  # set if a probe at start-up chose it
    collective_reason: str = ""
    phases: dict[str, float] = {}  # the seconds of each phase of loading


class Failed(msgspec.Struct, tag=True):
    """The core's last message. `bad_input` blames a setting or the checkpoint."""

    message: str
    bad_input: bool = False


class Flushed(msgspec.Struct, tag=True):
    done: bool


class Started(msgspec.Struct, array_like=True):
    """A request was admitted for the first time."""

    request: int
    cached_tokens: int
    queue_seconds: float
    host_tokens: int = 0  # of the cached tokens, those that came from the host, and from the disk
    disk_tokens: int = 0


class PromptLogprobs(msgspec.Struct, array_like=True):
    """The scores of consecutive prompt positions. Each position is reported once, in order."""

    request: int
    logprobs: bytes  # fp32, one for each position
    scores: bytes = b""  # one row for each position, laid out as in `StepOutputs.scores`


class Finished(msgspec.Struct, array_like=True):
    """A request has ended. With "stop", the last token sent is the stop token."""

    request: int
    reason: Literal["stop", "length", "error"]
    preemptions: int = 0
    message: str = ""
    bad_grammar: bool = False  # the error is the request's own


class CacheStats(msgspec.Struct, array_like=True):
    """The prefix cache's totals since the start, in tokens. A snapshot counts by its pages."""

    device_hits: int = 0
    host_hits: int = 0
    disk_hits: int = 0
    recomputed: int = 0  # computed again, because they were evicted or their request preempted
    device_evicted: int = 0  # evicted from a tier without a copy in the one above or below it
    host_evicted: int = 0
    disk_evicted: int = 0
    host_used: int = 0  # these two are the present contents
    disk_used: int = 0


class Load(msgspec.Struct, array_like=True):
    """How busy the core is, for the metrics, `/v1/loads` and admission."""

    running: int = 0
    queued: int = 0
    used_tokens: int = 0  # in pages that requests hold; evictable prefixes do not count
    preemptions: int = 0  # this and the two counts of steps are totals since the start
    steps: int = 0
    graphed_steps: int = 0
    tokens_per_s: float = 0.0  # over the last decode log interval
    busy_seconds: float = 0.0  # the device's total time on steps
    active_seconds: float = 0.0  # the total time with work queued or running, up to the same step
    queued_tokens: int = 0
    cache: CacheStats = msgspec.field(default_factory=CacheStats)
    dp_ranks: "list[Load]" = []  # set if there are several; the fields above are then their sums


class StepOutputs(msgspec.Struct, tag=True):
    """One step's results, to be applied in field order. It is also sent for a change in load.

    `requests`, `tokens` and `logprobs` are parallel int64, int32 and fp32 arrays. A request may
    appear several times; its tokens are then in order.
    """

    started: list[Started] = []
    prompt_logprobs: list[PromptLogprobs] = []
    requests: bytes = b""
    tokens: bytes = b""
    logprobs: bytes = b""
    # By index into those arrays, where the request asked for more than its token's logprob: the top
    # token ids as int32, and then their logprobs and those of `Sampling.probe_ids` as fp32.
    scores: dict[int, bytes] = {}
    verified: bytes = b""  # with speculation, int64 triples: request, drafts made, drafts accepted
    finished: list[Finished] = []
    load: Load = msgspec.field(default_factory=Load)
    sent_at: float | None = None  # `time.monotonic`, which a machine's processes share
    stalled_seconds: float = 0.0  # how long pages held for KV transfers have blocked the queue


ToCore = Submit | Pixels | Abort | Flush | Ping | StartProfile | StopProfile
FromCore = Ready | Failed | Flushed | Profiled | ProfilerBusy | StepOutputs | WantPixels
