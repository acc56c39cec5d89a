"""Runs a job in sender processes that do nothing else, so no other work delays their timestamps."""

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

_STREAMS_PER_PROCESS = 512
_SPARE_FILES = 64


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_processes(streams: int, asked: int | None) -> int:
    """Returns how many sender processes to use.

    Unless the user `asked` for a number, half of the cores are left for a server on this machine.
    """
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
    """Runs a job in this process. That suits traffic that is not measured, such as a warm-up."""
    return uvloop.run(LoadGenerator(job, report).run(monotonic()))


def run_in_processes(
    job: Job, processes: int, report: Report, meanwhile: Sequence[AbstractContextManager[None]] = ()
) -> list[Result]:
    """Splits a job among sender processes, starts them together, and returns their results.

    The contexts in `meanwhile`, such as samplers of metrics, are open only while requests run.
    """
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
    """The main function of a sender process. If the parent dies, the next report ends it."""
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
    gc.set_threshold(100_000)  # a garbage collection would delay every stream's timestamps
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        pipe.send(None)
        pipe.send(runner.run(load.run(pipe.recv())))


@contextlib.contextmanager
def _sender() -> Iterator[Connection]:
    """Starts a sender process in its own session, so that Ctrl-C reaches only the parent."""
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
    """Assigns the slots to the processes in turn. Each conversation goes with its slot."""
    slots = job.slots or len(job.conversations)
    for rank in range(processes):
        own = {k: each for k, each in job.conversations.items() if k % slots % processes == rank}
        own_slots = job.slots and len(range(rank, slots, processes))
        histories = job.histories and {k: each for k, each in job.histories.items() if k in own}
        yield msgspec.structs.replace(job, conversations=own, slots=own_slots, histories=histories)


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
            names = "done", "total", "failed", "in_flight", "tokens"
            sums: list[Any] = [sum(getattr(p, name) for p in latest.values()) for name in names]
            report(Progress("running", *sums))
    return list(results.values())
