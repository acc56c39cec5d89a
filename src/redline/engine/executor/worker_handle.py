"""One rank as the core sees it."""

import subprocess
import time
from collections import deque
from contextlib import suppress

from redline.engine.executor.messages import (
    Done,
    Drafted,
    Inquire,
    Located,
    Pulled,
    Standing,
    Stranded,
)
from redline.engine.ipc.link import Channel
from redline.engine.ipc.spawn import describe_end
from redline.spec.messages import Failed, Profiled, ProfilerBusy, Ready
from redline.spec.parallel import RankInfo
from redline.spec.step import Ints, StepResult


class WorkerHandle:
    """Keeps what the rank has said until it is asked for."""

    def __init__(
        self, place: RankInfo, node: int, channel: Channel, process: subprocess.Popen[bytes] | None
    ) -> None:
        """There is a `process` only on this machine."""
        self.place, self.node, self.channel, self.process = place, node, channel, process
        self.ready: Ready | None = None
        self.failure: Failed | Stranded | None = None
        self.profiled: Profiled | None = None
        self.is_profiler_busy = False
        self.drafts: Ints | None = None
        self.results: deque[StepResult | None] = deque()
        self.address = b""
        self.pulled: dict[int, str] = {}
        self.owed_steps = 0
        self.stepped_at = 0.0  # when it last finished a step, or got one after having none
        self.standing: Standing | None = None
        self.asked_at: float | None = None  # while it owes a `Standing`

    def __str__(self) -> str:
        return f"{self.place} on node {self.node}" if self.node else str(self.place)

    def run(self, encoded_step: bytes) -> None:
        if not self.owed_steps:
            self.stepped_at = time.monotonic()
        self.owed_steps += 1
        self.channel.send(encoded_step)

    def inquire(self) -> None:
        if self.asked_at is None:
            self.asked_at = time.monotonic()
            self.channel.send(Inquire())

    def listen(self) -> None:
        for message in self.channel.take():
            match message:
                case Done(result=result):
                    self.results.append(result)
                    self.owed_steps, self.stepped_at = self.owed_steps - 1, time.monotonic()
                case Drafted(drafts=drafts):
                    self.drafts = drafts
                case Standing():
                    self.standing, self.asked_at = message, None
                case Located(address=address):
                    self.address = address
                case Pulled(errors=errors):
                    self.pulled |= errors
                case Ready():
                    self.ready = message
                case Profiled():
                    self.profiled = message
                case ProfilerBusy(is_busy=is_busy):
                    self.is_profiler_busy = is_busy
                case Failed() | Stranded():
                    self.failure = message

    def how_it_ended(self) -> str:
        """For one whose channel has a fault."""
        if self.process:
            with suppress(subprocess.TimeoutExpired):
                return describe_end(self.process.wait(1))
        return f"is gone: {self.channel.fault}"
