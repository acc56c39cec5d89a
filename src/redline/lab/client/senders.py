"""Runs a job in processes that do nothing else, so that no other work delays their clocks."""

import asyncio
import contextlib
import gc
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection, Pipe, wait
from time import monotonic
from typing import Any

import msgspec
import uvloop

from redline.lab.client.load import Job, LoadGenerator, Result
from redline.lab.client.progress import Progress, Report
from redline.lab.client.workload import MAX_PROCESSES
from redline.lab.errors import UnreachableError
from redline.spec.errors import EngineError, SettingError
from redline.spec.files import raise_open_file_limit

__all__ = [
    "choose_processes",
    "repeating",
    "run_here",
    "run_in_processes",
    "send",
    "usable_cores",
]

_STREAMS_PER_PROCESS = 512
_SPARE_FILES = 64


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_processes(streams: int, asked: int | None) -> int:
    """Half of the cores are left for a server on the same machine."""
    files = raise_open_file_limit()
    needed = math.ceil(streams / max(files - _SPARE_FILES, 1))
    if needed > (asked or MAX_PROCESSES):
        raise SettingError(
            f"{streams:,} streams need {needed} processes, since each may open only {files} "
            "files; raise `ulimit -n` or --processes"
        )
    wanted = min(math.ceil(streams / _STREAMS_PER_PROCESS), usable_cores() // 2)
    return min(asked or max(wanted, needed), streams)


def run_here(job: Job, report: Report) -> Result:
    """For traffic that is not measured."""
    return uvloop.run(LoadGenerator(job, report).run(monotonic()))


def run_in_processes(
    job: Job, processes: int, report: Report, meanwhile: Sequence[AbstractContextManager[None]] = ()
) -> list[Result]:
    """The contexts of `meanwhile` are open just while requests run."""
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(_sender()) for _ in range(processes)]
        try:
            for pipe, share in zip(pipes, _shares(job, processes), strict=True):
                pipe.send(share)
            for pipe in pipes:
                if (problem := pipe.recv()) is not None:
                    raise UnreachableError(problem)
            for context in meanwhile:
                stack.enter_context(context)
            start = monotonic()
            for pipe in pipes:
                pipe.send(start)
            return _collect(pipes, report)
        except (EOFError, ConnectionError):
            raise EngineError("a process of the load generator died; the run is lost") from None


@contextlib.contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Calls `action` in a thread every `seconds`, for as long as the context is open."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def send(descriptor: int) -> None:
    """A sender's life. It ends at its next report if its parent has gone."""
    with Connection(descriptor) as pipe:
        try:
            _serve(pipe)
        except* (EOFError, ConnectionError):
            sys.exit(1)


def _serve(pipe: Connection) -> None:
    try:
        load = LoadGenerator(pipe.recv(), pipe.send)
    except UnreachableError as error:
        pipe.send(str(error))
        return
    gc.freeze()
    gc.set_threshold(100_000)  # a collection stops every stream's clock
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        pipe.send(None)
        pipe.send(runner.run(load.run(pipe.recv())))


@contextlib.contextmanager
def _sender() -> Iterator[Connection]:
    """In a session of its own, so that Ctrl-C reaches only the parent."""
    ours, theirs = Pipe()
    code = f"from {__name__} import send; send({theirs.fileno()})"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        yield ours
    finally:
        process.kill()
        process.wait()
        ours.close()


def _shares(job: Job, processes: int) -> Iterator[Job]:
    """Slots are dealt out in turn, and each conversation goes where its slot is."""
    slots = job.slots or len(job.conversations)
    for rank in range(processes):
        own = {k: each for k, each in job.conversations.items() if k % slots % processes == rank}
        own_slots = job.slots and len(range(rank, slots, processes))
        yield msgspec.structs.replace(job, conversations=own, slots=own_slots)


def _collect(pipes: list[Connection], report: Report) -> list[Result]:
    results: dict[Any, Result] = {}
    latest: dict[Any, Progress] = {}
    while running := [pipe for pipe in pipes if pipe not in results]:
        ready: list[Any] = wait(running)
        for pipe in ready:
            message = pipe.recv()
            if isinstance(message, Result):
                results[pipe] = message
            else:
                latest[pipe] = message
        if len(latest) == len(pipes):
            sums: list[Any] = [sum(n) for n in zip(*(p[1:6] for p in latest.values()), strict=True)]
            report(Progress("running", *sums))
    return list(results.values())
