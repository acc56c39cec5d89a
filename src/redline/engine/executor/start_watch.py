"""The deadlines of the ranks' start-up, and who is named when one passes or a rank fails."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from redline.engine.executor.messages import Stage
from redline.engine.executor.worker_handle import WorkerHandle
from redline.engine.ipc.link import exchange
from redline.spec.messages import Failed
from redline.spec.parallel import layout_of
from redline.spec.settings.table import Settings

_MIN_SILENT_SECONDS = 300.0  # importing torch from a cold disk can take minutes
_MIN_CONNECT_SECONDS, _CONNECT_SHARE = 120.0, 0.4  # the share is of --watchdog-timeout
_ANSWER_SECONDS = 3.0  # a rank that is alive answers sooner
_CAUSE_SECONDS = 2.0  # how long to wait, after a `PeerFailed`, to hear which rank caused it
_LINKS = (
    "check the IOMMU and ACS, or set NCCL_P2P_DISABLE=1; `redline selftest --gpus N` tests them"
)
_SLOW = "if it is only slow, raise --dist-timeout"
# What a rank does in each stage, and the remedy if it stalls there.
_STAGES = {
    Stage.DEVICE: ("opening its device", "see whether `nvidia-smi` answers"),
    Stage.JOIN: ("joining the process group", "check the firewall and NCCL_SOCKET_IFNAME"),
    Stage.EXCHANGE: ("in the first exchange", _LINKS),
    Stage.PROBE: ("probing the all-reduce", "--disable-custom-all-reduce skips the probe"),
    Stage.WEIGHTS: ("loading the weights", _SLOW),
    Stage.WARM_UP: ("warming up", _SLOW),
}


class Deadlines(NamedTuple):
    """In seconds."""

    silent: float  # for an answer to `GetStatus`
    connecting: float  # for each stage before the weights
    loading: float  # for each later stage, once some rank has its weights and waits for the others

    @classmethod
    def of(cls, settings: Settings) -> "Deadlines":
        return cls(
            max(settings.watchdog_timeout, _MIN_SILENT_SECONDS),
            max(_CONNECT_SHARE * settings.watchdog_timeout, _MIN_CONNECT_SECONDS),
            settings.dist_timeout if layout_of(settings).is_linked else math.inf,
        )


def is_testing_links(workers: Sequence[WorkerHandle]) -> bool:
    """Whether the ranks that are furthest behind are in their first collectives."""
    return min(worker.stage for worker in workers) in (Stage.EXCHANGE, Stage.PROBE)


def overdue(workers: Sequence[WorkerHandle], deadlines: Deadlines) -> str | None:
    """Returns the error, if a rank is silent or those furthest behind have stalled.

    A stage's clock starts again whenever any rank advances.
    """
    now, starting = time.monotonic(), [worker for worker in workers if not worker.ready]

    def silent(among: list[WorkerHandle], seconds: float) -> list[WorkerHandle]:
        return [each for each in among if each.asked_at and now - each.asked_at > seconds]

    if faulty := silent(starting, deadlines.silent):
        return f"{', '.join(map(str, faulty))} does not answer while it loads the model"
    stage = min((worker.stage for worker in starting), default=Stage.IMPORTS)
    seconds = math.inf
    if Stage.IMPORTS < stage < Stage.WEIGHTS:
        seconds = deadlines.connecting
    elif stage >= Stage.WEIGHTS and any(worker.stage == Stage.WARM_UP for worker in workers):
        seconds = deadlines.loading
    if now - max(worker.advanced_at for worker in workers) <= seconds:
        return None
    behind = [worker for worker in starting if worker.stage == stage]
    busy = [worker for worker in behind if not (worker.status and worker.status.waiting)]
    names = ", ".join(map(str, silent(behind, _ANSWER_SECONDS) or busy or behind))
    doing, remedy = _STAGES[stage]
    return f"{names} is still {doing} after {seconds:g} s; {remedy}"


def first_cause(workers: Sequence[WorkerHandle], first_reporter: WorkerHandle) -> Failed:
    """Prefers a rank that has failed or died to the peers that only lost it."""
    deadline = time.monotonic() + _CAUSE_SECONDS
    while True:
        for worker in workers:
            worker.listen()
            if isinstance(failure := worker.failure, Failed):
                if failure.bad_input:
                    return Failed(f"{failure.message} (on {worker})", bad_input=True)
                return Failed(f"{worker}: {failure.message}")
            if worker.channel.fault:
                return Failed(f"{worker} {worker.describe_end()}")
        if time.monotonic() >= deadline:
            assert first_reporter.failure is not None
            return Failed(f"{first_reporter}: {first_reporter.failure.message}")
        exchange([worker.channel for worker in workers], 10)
