"""What the core needs of an executor. `uniproc.py` and `multiproc.py` implement it."""

from collections.abc import Sequence
from typing import Protocol

from redline.engine.ipc.link import Watched
from redline.spec.copies import CopyResults, PageCopy, TierContents
from redline.spec.messages import Ready, StartProfile, StopProfile
from redline.spec.step import Ints, Masks, Step, StepResult


class ReplicaExecutor(Protocol):
    """Runs the steps of one copy of the model, for a `Replica` in the core.

    A step has one part for each of the replica's DP ranks, and so has its result. Steps run in the
    order of their submission. A method returns None if its answer has not come yet.
    """

    def submit(self, steps: Sequence[Step]) -> None: ...
    def drafts(self, dp_rank: int) -> Ints | None: ...
    def sample(self, dp_rank: int, masks: Masks) -> None: ...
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

    def tier_contents(self, dp_rank: int) -> TierContents:
        """What all the workers of this DP rank have in host memory and on disk."""

    def copy(self, dp_rank: int, copy: PageCopy) -> None:
        """Starts a copy between tiers on each of its workers."""

    def copied(self, dp_rank: int) -> CopyResults:
        """Its copies that all of them have ended since the last call."""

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
