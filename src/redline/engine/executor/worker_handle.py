"""One rank as the core sees it."""

import subprocess
import time
from collections import deque
from contextlib import suppress

from redline.engine.executor.messages import (
    Copied,
    Drafts,
    Entered,
    GetStatus,
    LinkResults,
    NixlAddress,
    PeerFailed,
    Pulled,
    Stage,
    Status,
    StepDone,
)
from redline.engine.ipc.link import Channel
from redline.engine.ipc.spawn import describe_end
from redline.spec.copies import CopyResults, TierContents
from redline.spec.messages import Failed, Profiled, ProfilerBusy, Ready
from redline.spec.parallel import RankInfo
from redline.spec.step import Ints, StepResult


class WorkerHandle:
    """Owns the socket to one rank, and keeps its messages until `MultiprocExecutor` wants them."""

    def __init__(
        self, info: RankInfo, node: int, channel: Channel, process: subprocess.Popen[bytes] | None
    ) -> None:
        """`process` is None for a rank on another node."""
        self.info, self.node, self.channel, self.process = info, node, channel, process
        self.stage, self.advanced_at = Stage.IMPORTS, time.monotonic()
        self.ready: Ready | None = None
        self.link_results: LinkResults | None = None
        self.failure: Failed | PeerFailed | None = None
        self.profiled: Profiled | None = None
        self.is_profiler_busy = False
        self.drafts: Ints | None = None
        self.results: deque[StepResult | None] = deque()
        self.address = b""
        self.pulled: dict[int, str] = {}
        self.tier_contents = TierContents()
        self.copied: CopyResults = {}
        self.pending_steps = 0
        self.stepped_at = 0.0  # when it last finished a step, or got one after having none
        self.status: Status | None = None
        self.asked_at: float | None = None  # when an unanswered `GetStatus` was sent

    def __str__(self) -> str:
        return f"{self.info} on node {self.node}" if self.node else str(self.info)

    def run(self, encoded_step: bytes) -> None:
        if not self.pending_steps:
            self.stepped_at = time.monotonic()
        self.pending_steps += 1
        self.channel.send(encoded_step)

    def request_status(self) -> None:
        if self.asked_at is None:
            self.asked_at = time.monotonic()
            self.channel.send(GetStatus())

    def listen(self) -> None:
        for message in self.channel.take():
            match message:
                case StepDone(result=result):
                    self.results.append(result)
                    self.pending_steps, self.stepped_at = self.pending_steps - 1, time.monotonic()
                case Drafts(drafts=drafts):
                    self.drafts = drafts
                case Status():
                    self.status, self.asked_at = message, None
                case NixlAddress(address=address):
                    self.address = address
                case Pulled(errors=errors):
                    self.pulled |= errors
                case TierContents():
                    self.tier_contents = message
                case Copied(results=results):
                    self.copied |= results
                case Entered(stage=stage):
                    self.stage, self.advanced_at = stage, time.monotonic()
                case LinkResults():
                    self.link_results = message
                case Ready():
                    self.ready = message
                case Profiled():
                    self.profiled = message
                case ProfilerBusy(is_busy=is_busy):
                    self.is_profiler_busy = is_busy
                case Failed() | PeerFailed():
                    self.failure = message

    def describe_end(self) -> str:
        """Once the channel has a fault: how the rank ended, as the end of a sentence about it."""
        if self.process:
            with suppress(subprocess.TimeoutExpired):
                return describe_end(self.process.wait(1))
        return f"is gone: {self.channel.fault}"
