"""Reads the batch size that a server reports, from its /metrics and from its log."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from redline.lab.client.control import Control
from redline.lab.client.server_monitor import read_metrics
from redline.lab.errors import FileError
from redline.lab.logs.lines import Lines
from redline.lab.logs.reader import LogReader, NotALogError
from redline.lab.logs.traffic import Status

_KEPT_LINES = 10_000


class _Closed(Exception):
    pass


class LogTail:
    """Follows a server's log in a thread.

    It first reads to the end, which gives the CUDA graph sizes. After that it appends each new
    decode line to `new_lines`, which `BatchMonitor` empties.
    """

    def __init__(self, path: str) -> None:
        self.new_lines: deque[Status] = deque(maxlen=_KEPT_LINES)
        self.caught_up = threading.Event()
        self.closed = False
        self.error: FileError | None = None
        self._path, self._reader = path, LogReader()
        self._status: Status | None = None

    @property
    def buckets(self) -> list[int]:
        return self._reader.start.graph_buckets

    def read(self) -> None:
        try:
            self._reader.read(Lines(self._path, self._at_end), self._after_line)
        except FileError as error:
            self.error = error
        except _Closed:
            pass
        finally:
            self.caught_up.set()

    def _at_end(self) -> None:
        if not self.caught_up.is_set() and self._reader.lines:
            try:
                self._reader.require_log()
            except NotALogError as error:
                self.error = error
        self.caught_up.set()
        self._after_line()

    def _after_line(self) -> None:
        if self.closed:
            raise _Closed
        if (status := self._reader.status) and status is not self._status:
            self._status = status
            if self.caught_up.is_set():
                self.new_lines.append(status)


@contextlib.contextmanager
def tailing(path: str | None, timeout_s: float) -> Iterator[LogTail | None]:
    """Follows the log, after waiting up to `timeout_s` for its existing lines to be read.

    A file without any server's line is no error, since such a line may still come.
    """
    if path is None:
        yield None
        return
    tail = LogTail(path)
    threading.Thread(target=tail.read, daemon=True).start()
    try:
        tail.caught_up.wait(timeout_s)
        if tail.error and not isinstance(tail.error, NotALogError):
            raise tail.error
        yield tail
    finally:
        tail.closed = True


class BatchMonitor:
    """Confirms that the server really ran the batch that we sent, and counts its eager steps."""

    def __init__(self, control: Control, log: LogTail | None) -> None:
        self._control, self._log = control, log
        first = dict(read_metrics(control) or {})
        self._has_metrics = "running" in first or "steps" in first
        self.at_start = int(first.get("running", 0))
        # Whether to wait for the server's report. `FixedBatch` clears this if none comes.
        self.expected = "running" in first or log is not None
        self.sources: set[str] = set()  # "metrics" and "log", once each has reported a batch
        self.steps: int | None = None  # decode steps so far, or decode lines if only the log tells
        self.eager_steps = 0
        self._first = first.get("steps", 0), first.get("eager", 0)
        self._counts_steps = False

    async def read(self) -> list[int]:
        """Returns the batch sizes that the server has reported since the last call."""
        batches = []
        if self._has_metrics and (now := await asyncio.to_thread(read_metrics, self._control)):
            if "steps" in now:
                self._counts_steps = True
                self.steps = max(round(now["steps"] - self._first[0]), 0)
                self.eager_steps = max(round(now["eager"] - self._first[1]), 0)
            batches.append(("metrics", int(now["running"])))
        while self._log and self._log.new_lines:
            status = self._log.new_lines.popleft()
            batches.append(("log", status.running))
            if status.graphed is not None and not self._counts_steps:
                self.steps = (self.steps or 0) + 1
                self.eager_steps += not status.graphed
        self.sources |= {source for source, batch in batches if batch > 0}
        return [batch for _, batch in batches if batch > 0]
