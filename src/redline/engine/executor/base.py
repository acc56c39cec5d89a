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
    def draw(self, masks: Ints) -> None: ...
    def collect(self) -> StepResult: ...
    def close(self) -> None: ...


class ReplicaExecutor(Protocol):
    """As a worker, with a step and a result for each lane. None stands for "not yet"."""

    def submit(self, steps: Sequence[Step]) -> None: ...
    def drafts(self, dp_rank: int) -> Ints | None: ...
    def draw(self, dp_rank: int, masks: Ints) -> None: ...
    def collect(self) -> list[StepResult] | None: ...


class Executor(Protocol):
    """All of a server's workers."""

    @property
    def ready(self) -> Ready: ...
    @property
    def replica_executors(self) -> Sequence[ReplicaExecutor]: ...
    @property
    def watched(self) -> Sequence[Watched]: ...

    def poll(self) -> int | None:
        """Takes their news, and raises if one has failed. Returns the milliseconds to the next."""

    def ping(self) -> None:
        """A worker that then stays silent counts as failed."""

    def addresses(self, cache: int) -> list[bytes]:
        """Of the porters of a cache's ranks. This and the next three are as a `Porter`'s."""

    def pull(
        self, cache: int, number: int, addresses: list[bytes], sources: Ints, targets: Ints
    ) -> None: ...
    def pulled(self) -> dict[int, str]: ...
    def forget(self, address: bytes) -> None: ...
    def profile(self, order: StartProfile | StopProfile) -> str: ...
    def close(self) -> None: ...


class UniProcExecutor:
    """Both `Executor` and `ReplicaExecutor`. It waits where those may say "not yet"."""

    watched = ()

    def __init__(self, worker: StepRunner, settings: Settings, front: Link) -> None:
        self._worker: Any = worker  # a whole `Worker` in either half of a pair
        # Unlike `Link.send`, this does not raise once the front end has gone.
        self._profiler = Profiler(settings.device == "cuda", partial(Channel.send, front))
        # A prefill server's steps are long, and decode servers wait for its answers meanwhile.
        self._impatient, self._running = settings.disaggregation_mode == "prefill", 0
        self.replica_executors = [self]
        sizes = worker.weight_bytes, worker.cache_bytes, worker.graph_bytes
        phases = getattr(worker, "phases", {})
        self.ready = Ready(*sizes, tuple(worker.graph_buckets), phases=phases)

    def submit(self, steps: Sequence[Step]) -> None:
        self._worker.submit(*steps)
        self._running += 1

    def drafts(self, dp_rank: int) -> Ints:
        return self._worker.drafts()

    def draw(self, dp_rank: int, masks: Ints) -> None:
        self._worker.draw(masks)

    def collect(self) -> list[StepResult] | None:
        if self._impatient and not self._worker.is_collectable():
            return None
        result = self._worker.collect()
        self._running -= 1
        self._profiler.stepped()
        return [result]

    def poll(self) -> int | None:
        seconds = self._profiler.poll()
        return 1 if self._running else None if seconds is None else int(1000 * seconds)

    def addresses(self, cache: int) -> list[bytes]:
        return [self._worker.kv_transfer.address]

    def pull(
        self, cache: int, number: int, addresses: list[bytes], sources: Ints, targets: Ints
    ) -> None:
        self._worker.kv_transfer.pull(number, *addresses, sources, targets)

    def pulled(self) -> dict[int, str]:
        return self._worker.kv_transfer.ended()

    def forget(self, address: bytes) -> None:
        self._worker.kv_transfer.forget(address)

    def ping(self) -> None:
        """The core's own answer shows that its worker is not stuck."""

    def profile(self, order: StartProfile | StopProfile) -> str:
        return self._profiler.handle(order)

    def close(self) -> None:
        self._profiler.stop()
        self._worker.close()


def worker_config(launch: Launch, place: RankInfo | None = None) -> WorkerConfig:
    place = place or RankInfo()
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
        state_pages=state_pages(launch.shape, place.layout, cache_dtype),
        transfers=_transfers(settings),
        place=place,
    )


def _transfers(settings: Settings) -> Literal["loopback", "network"] | None:
    if settings.disaggregation_mode == "null":
        return None
    local = settings.host == "localhost"
    with suppress(ValueError):
        local = ipaddress.ip_address(settings.host.strip("[]")).is_loopback
    return "loopback" if local and settings.nnodes == 1 else "network"
