"""Records steps with torch's profiler, as a trace that Perfetto opens."""

import gc
import gzip
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from redline.spec.allocator import return_free_memory
from redline.spec.messages import ProfilerBusy, StartProfile, StopProfile

_log = logging.getLogger(__name__)

_MAX_SECONDS = 300.0  # from the request, so they include the wait for `start_step`
# By how much the process may grow while it records. Writing takes about 8 times that memory, and
# about 8 times more again with stacks, which torch records compactly.
_MAX_MEMORY_BYTES, _STACK_FACTOR = 64 << 20, 8
_MAX_TRACES, _MAX_DISK_BYTES = 100, 1 << 30  # of this process's traces that are still on disk
_CHECK_SECONDS = 0.1  # between two checks of the time and the memory


class Profiler:
    """Records one profile at a time, and ends it at a limit of steps, time or memory.

    An executor owns it, and uses it only from the thread that runs the steps. Starting and writing
    stop that thread, so it calls `announce` before and after, for the watchdog. The methods that
    return a string return the reason for a refusal, or nothing.
    """

    def __init__(self, on_gpu: bool, announce: Callable[[ProfilerBusy], None]) -> None:
        self._on_gpu, self._announce = on_gpu, announce
        self._request: StartProfile | None = None
        self._recording: Any = None
        self._steps = 0  # recorded so far; negative while steps are being skipped
        self._deadline = self._checked_at = 0.0
        self._memory_limit = 0
        self._traces: list[Path] = []

    def handle(self, request: StartProfile | StopProfile) -> str:
        return self._start(request) if isinstance(request, StartProfile) else self.stop()

    def stepped(self) -> None:
        if not self._request:
            return
        self._steps += 1
        if self._steps == 0:
            _warn_of(self._record(self._request))
        elif self._steps == self._request.steps:
            _warn_of(self.stop())

    def poll(self) -> float | None:
        """Enforces the limits of time and memory. Returns the seconds until the next call."""
        if not self._request:
            return None
        if (now := time.monotonic()) - self._checked_at >= _CHECK_SECONDS:
            self._checked_at = now
            is_large = self._recording and _memory_bytes() > self._memory_limit
            if is_large or now >= self._deadline:
                _log.info(
                    "The profile has reached its limit of %s.", "memory" if is_large else "time"
                )
                _warn_of(self.stop())
        return _CHECK_SECONDS

    def stop(self) -> str:
        request, recording = self._request, self._recording
        self._request = self._recording = None
        if request is None:
            last = f". The last one is in {self._traces[-1]}" if self._traces else ""
            return f"no profile is being recorded; call /start_profile first{last}"
        if recording is None:
            return "the profile was stopped before its first step"
        self._announce(ProfilerBusy(True))
        try:
            recording.stop()
            self._write(recording, request)
        except (OSError, RuntimeError) as error:
            return f"the trace cannot be written: {error}"
        finally:
            del recording
            _free_trace()
            self._announce(ProfilerBusy(False))
        _log.info("The profile is in %r.", request.path)
        return ""

    def _start(self, request: StartProfile) -> str:
        if self._request:
            return "a profile is being recorded already; call /stop_profile first"
        try:
            self._traces = [path for path in self._traces if path.exists()]
            size = sum(path.stat().st_size for path in self._traces)
            if len(self._traces) >= _MAX_TRACES or size >= _MAX_DISK_BYTES:
                return (
                    f"this server has written {len(self._traces)} traces of {size >> 20} MiB in "
                    f"all; move some out of {request.root} first"
                )
            _scratch_folder(request).cleanup()  # shows now, and not at the end, that writing fails
        except OSError as error:
            return f"the trace cannot be written: {error}; check --profile-dir"
        self._request, self._steps = request, -request.skipped_steps
        self._deadline = time.monotonic() + _MAX_SECONDS
        return "" if request.skipped_steps else self._record(request)

    def _record(self, request: StartProfile) -> str:
        from torch.profiler import ProfilerActivity, profile  # the front end imports this module

        activities = [ProfilerActivity.CUDA] if request.gpu and self._on_gpu else []
        if request.cpu or not activities:
            activities.append(ProfilerActivity.CPU)
        recording = profile(
            activities=activities,
            with_stack=request.with_stack,
            record_shapes=request.record_shapes,
        )
        self._announce(ProfilerBusy(True))  # the first start imports much of torch, for seconds
        try:
            recording.start()
        except RuntimeError as error:
            self.stop()
            return f"torch's profiler cannot start: {error}"
        finally:
            self._announce(ProfilerBusy(False))
        growth = _MAX_MEMORY_BYTES // (_STACK_FACTOR if request.with_stack else 1)
        self._recording, self._memory_limit = recording, _memory_bytes() + growth
        return ""

    def _write(self, recording: Any, request: StartProfile) -> None:
        """Compresses the trace here, because torch would do that in the shared temporary folder."""
        with _scratch_folder(request) as scratch:
            plain, packed = Path(scratch, "trace.json"), Path(scratch, "trace.json.gz")
            recording.export_chrome_trace(str(plain))
            with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=3) as target:
                shutil.copyfileobj(source, target)
            # The front end has checked this too, but minutes ago, and maybe on another machine.
            path = Path(os.path.realpath(request.path))
            if not path.is_relative_to(os.path.realpath(request.root)):
                raise PermissionError("a symbolic link leads out of --profile-dir")
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(packed, path)
        self._traces.append(path)


def _scratch_folder(request: StartProfile) -> tempfile.TemporaryDirectory[str]:
    Path(request.root).mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=".redline-", dir=request.root)


def _memory_bytes() -> int:
    return psutil.Process().memory_info().rss


def _free_trace() -> None:
    """The next profile could otherwise fill this memory without the process growing."""
    gc.collect()
    return_free_memory()


def _warn_of(refusal: str) -> None:
    if refusal:
        _log.warning("No profile: %s.", refusal)
