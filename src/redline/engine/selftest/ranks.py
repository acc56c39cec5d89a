"""Starts a rank on each device as a server would, and has them test their links."""

import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing

from redline.engine.executor import nodes
from redline.engine.executor.messages import (
    CheckLinks,
    Connect,
    FromRank,
    LinkResults,
    LocalRankConfig,
)
from redline.engine.executor.start_watch import Deadlines, first_cause, is_testing_links, overdue
from redline.engine.executor.worker_handle import WorkerHandle
from redline.engine.ipc.framing import Decoder
from redline.engine.ipc.link import Channel, exchange
from redline.engine.ipc.listener import listen
from redline.engine.ipc.spawn import spawn
from redline.spec.errors import EngineError
from redline.spec.parallel import ParallelConfig, ranks_of

_DEADLINES = Deadlines(silent=300, connecting=45, loading=0)
_HOST, _POLL_SECONDS = "127.0.0.1", 0.1


class LinkError(EngineError):
    """The ranks met, but their collectives failed or hung."""


def check_links(devices: Sequence[str], hidden: int, *, peer_access: bool) -> LinkResults:
    """Returns rank 0's results, or raises EngineError. No rank is left running."""
    workers: list[WorkerHandle] = []
    with ExitStack() as stack:
        store = stack.enter_context(listen(_HOST, 0, "the loopback interface"))
        for info, device in zip(ranks_of(ParallelConfig(len(devices))), devices, strict=True):
            local = LocalRankConfig(
                b"", device, len(devices), nodes.interface_of(_HOST), "warning", None
            )
            ours, theirs = socket.socketpair()
            with theirs:
                given = [theirs.fileno()] if info.rank else [theirs.fileno(), store.fileno()]
                stack.callback(_end, process := spawn(nodes.RANK_MODULE, local, *given))
            channel = stack.enter_context(closing(Channel(ours, Decoder(FromRank))))
            workers.append(WorkerHandle(info, 0, channel, process))
            is_gloo = device == "cpu" or len(set(devices)) < len(devices)
            connect = Connect(
                "gloo" if is_gloo else "nccl", _HOST, store.getsockname()[1], peer_access
            )
            channel.send(CheckLinks(info, connect, hidden))
        while not all(worker.link_results for worker in workers):
            for worker in workers:
                worker.request_status()
            problem = _listen(workers) or overdue(workers, _DEADLINES)
            if problem:
                raise (LinkError if is_testing_links(workers) else EngineError)(problem)
    assert workers[0].link_results
    return workers[0].link_results


def _listen(workers: list[WorkerHandle]) -> str | None:
    """Takes the ranks' messages for a moment, and returns the first failure."""
    time.sleep(_POLL_SECONDS)
    exchange([worker.channel for worker in workers], 0)
    for worker in workers:
        worker.listen()
        if worker.failure or worker.channel.fault:
            return first_cause(workers, worker).message
    return None


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
