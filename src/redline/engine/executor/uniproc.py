"""The executor for a single worker, which runs in the core's own process."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from redline.engine.ipc.link import Channel, Link
from redline.spec.copies import CopyResults, PageCopy, TierContents
from redline.spec.messages import Ready, StartProfile, StopProfile
from redline.spec.settings.table import Settings
from redline.spec.step import Ints, Masks, Step, StepResult
from redline.worker.profiler import Profiler

if TYPE_CHECKING:
    from redline.worker.base import Worker


class UniProcExecutor:
    """The `Executor` for one worker that runs in the core's own process.

    It is also its own `ReplicaExecutor`. Except on a prefill server, `collect` waits for the step
    and never returns None.
    """

    watched = ()

    def __init__(self, worker: "Worker", settings: Settings, front: Link) -> None:
        self._worker: Any = worker  # its `kv_transfer` is set in either half of a pair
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

    def sample(self, dp_rank: int, masks: Masks) -> None:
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

    def tier_contents(self, dp_rank: int) -> TierContents:
        copier = self._worker.copier
        return copier.contents if copier else TierContents()

    def copy(self, dp_rank: int, copy: PageCopy) -> None:
        self._worker.copier.start(copy)

    def copied(self, dp_rank: int) -> CopyResults:
        return self._worker.copier.ended()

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
