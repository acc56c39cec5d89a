"""What the core needs of a replica's workers, and the case of one worker in its own process."""

import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Protocol

from redline.engine.ipc.link import Channel, Link, Watched
from redline.engine.launch import Launch
from redline.spec.messages import Ready, StartProfile, StopProfile
from redline.spec.parallel import RankInfo
from redline.spec.settings.capacity import state_pages
from redline.spec.settings.table import Settings
from redline.spec.step import PAGE_TOKENS, Ints, Step, StepResult
from redline.worker.config import WorkerConfig
from redline.worker.profiler import Profiler


class StepRunner(Protocol):
    """A worker. Steps run in the order of their submission."""

    @property
    def weight_bytes(self) -> int: ...
    @property
    def cache_bytes(self) -> int: ...
    @property
    def graph_bytes(self) -> int: ...
    @property
    def graph_buckets(self) -> tuple[int, ...]: ...
    def submit(self, step: Step) -> None: ...
    def drafts(self) -> Ints: ...
    def sample(self, masks: Ints) -> None: ...
    def collect(self) -> StepResult: ...
    def close(self) -> None: ...


class ReplicaExecutor(Protocol):
    """Runs the steps of one copy of the model, for a `Replica` in the core.

    A step has one part for each of the replica's DP ranks, and so has its result. Steps run in the
    order of their submission. A method returns None if its answer has not come yet.
    """

    def submit(self, steps: Sequence[Step]) -> None: ...
    def drafts(self, dp_rank: int) -> Ints | None: ...
    def sample(self, dp_rank: int, masks: Ints) -> None: ...
    def collect(self) -> list[StepResult] | None: ...


class Executor(Protocol):
    """Owns all of a server's workers. `EngineCore` calls it, only from the step loop's thread.

    The step loop waits on the sockets in `watched`, and then calls `poll`.
    """

    @property
    def ready(self) -> Ready: ...
    @property
    def replica_executors(self) -> Sequence[ReplicaExecutor]: ...
    @property
    def watched(self) -> Sequence[Watched]: ...

    def poll(self) -> int | None:
        """Reads the workers' messages, and raises if a worker has failed.

        Returns the milliseconds until it must be called again, or None for no limit.
        """

    def ping(self) -> None:
        """Asks every worker for a sign of life. One that stays silent counts as failed."""

    def addresses(self, dp_rank: int) -> list[bytes]:
        """The NIXL address of each worker in this DP rank, in rank order."""

    def pull(
        self, dp_rank: int, number: int, addresses: list[bytes], sources: Ints, targets: Ints
    ) -> None:
        """Starts to copy the pages `sources` of the workers at `addresses` to our `targets`."""

    def pulled(self) -> dict[int, str]:
        """The numbers of the pulls that have ended since the last call, each with any error."""

    def forget(self, address: bytes) -> None:
        """Ends the pulls from this NIXL address, and the connection to it."""

    def profile(self, request: StartProfile | StopProfile) -> str:
        """Returns the reason for a refusal, or nothing."""

    def close(self) -> None: ...


class UniProcExecutor:
    """The `Executor` for one worker that runs in the core's own process.

    It is also its own `ReplicaExecutor`. Except on a prefill server, `collect` waits for the step
    and never returns None.
    """

    watched = ()

    def __init__(self, worker: StepRunner, settings: Settings, front: Link) -> None:
        self._worker: Any = worker  # a whole `Worker` in either half of a pair
        # Unlike `Link.send`, this does not raise once the front end has gone.
        self._profiler = Profiler(settings.device == "cuda", partial(Channel.send, front))
        # A prefill server's steps are long, and decode servers wait for its answers meanwhile.
        self._never_waits, self._running = settings.disaggregation_mode == "prefill", 0
        self.replica_executors = [self]
        sizes = worker.weight_bytes, worker.cache_bytes, worker.graph_bytes
        phases = getattr(worker, "phases", {})
        self.ready = Ready(*sizes, tuple(worker.graph_buckets), phases=phases)

    def submit(self, steps: Sequence[Step]) -> None:
        self._worker.submit(*steps)
        self._running += 1

    def drafts(self, dp_rank: int) -> Ints:
        return self._worker.drafts()

    def sample(self, dp_rank: int, masks: Ints) -> None:
        self._worker.sample(masks)

    def collect(self) -> list[StepResult] | None:
        if self._never_waits and not self._worker.is_collectable():
            return None
        result = self._worker.collect()
        self._running -= 1
        self._profiler.stepped()
        return [result]

    def poll(self) -> int | None:
        seconds = self._profiler.poll()
        return 1 if self._running else None if seconds is None else int(1000 * seconds)

    def addresses(self, dp_rank: int) -> list[bytes]:
        return [self._worker.kv_transfer.address]

    def pull(
        self, dp_rank: int, number: int, addresses: list[bytes], sources: Ints, targets: Ints
    ) -> None:
        self._worker.kv_transfer.pull(number, *addresses, sources, targets)

    def pulled(self) -> dict[int, str]:
        return self._worker.kv_transfer.ended()

    def forget(self, address: bytes) -> None:
        self._worker.kv_transfer.forget(address)

    def ping(self) -> None:
        """Does nothing: the worker shares the core's thread, so the core's answer covers it."""

    def profile(self, request: StartProfile | StopProfile) -> str:
        return self._profiler.handle(request)

    def close(self) -> None:
        self._profiler.stop()
        self._worker.close()


def worker_config(launch: Launch, rank: RankInfo | None = None) -> WorkerConfig:
    rank = rank or RankInfo()
    settings, cache_dtype = launch.settings, launch.settings.kv_cache_dtype
    decoded_tokens = settings.max_running_requests * (1 + launch.shape.drafts)
    return WorkerConfig(
        folder=launch.folder,
        shape=launch.shape,
        device=f"cuda:{settings.base_gpu_id}" if settings.device == "cuda" else "cpu",
        dtype=settings.dtype,
        cache_dtype="bfloat16" if cache_dtype == "bf16" else cache_dtype,
        rows=settings.max_running_requests,
        pages=settings.max_total_tokens // PAGE_TOKENS,
        context=settings.context_length,
        step_tokens=settings.chunked_prefill_size + decoded_tokens,
        graph_rows=settings.cuda_graph_max_bs,
        prefill_graphs=not settings.disable_piecewise_cuda_graph,
        dummy_weights=settings.load_format == "dummy",
        seed=settings.random_seed or 0,
        oea_baseline=settings.oea_baseline,
        state_pages=state_pages(launch.shape, rank.layout, cache_dtype),
        transfers=_transfers(settings),
        rank=rank,
    )


def _transfers(settings: Settings) -> Literal["loopback", "network"] | None:
    if settings.disaggregation_mode == "null":
        return None
    local = settings.host == "localhost"
    with suppress(ValueError):
        local = ipaddress.ip_address(settings.host.strip("[]")).is_loopback
    return "loopback" if local and settings.nnodes == 1 else "network"
