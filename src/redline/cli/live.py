"""Reaches the servers that a command's flags name, and shows progress on standard error."""

import argparse
import contextlib
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console

from redline.cli.load_flags import note_unused, read_target
from redline.lab.client.progress import Progress, Report
from redline.lab.client.workload import check_ranges
from redline.lab.io.redaction import printable
from redline.spec.errors import SettingError

if TYPE_CHECKING:  # these import SciPy, which `redline bench` does without
    from redline.lab.compare.live.servers import Servers

_LAUNCH_SECONDS = 1800
_LOG_SECONDS = 10
_RATE_SECONDS = 3


def read_servers(args: argparse.Namespace, sides: Sequence[object], budget: float = 0) -> "Servers":
    """Checks the flags of `add_launch_flags` and the client's, before a server's long start."""
    from redline.lab.compare.live.servers import Servers
    from redline.lab.compare.live.sides import Launch

    if not any(isinstance(side, Launch) for side in sides):
        note_unused(args, ("launch_timeout", "port", "server_log"), ": no side is a launch command")
    check_ranges(args, {"port": (1, 65535)})
    if args.launch_timeout is not None and not args.launch_timeout > 0:
        raise SettingError(f"--launch-timeout must be above 0, not {args.launch_timeout}")
    read_target(args, "127.0.0.1")
    timeout = args.launch_timeout or min(_LAUNCH_SECONDS, budget or _LAUNCH_SECONDS)
    progress = partial(live_progress, enabled=not args.disable_tqdm, said=set())
    return Servers(partial(read_target, args), progress, args.port, timeout, args.server_log)


@contextlib.contextmanager
def live_progress(
    label: str, enabled: bool = True, said: set[str] | None = None
) -> Iterator[Report]:
    """Yields the callback that a run reports to: a bar in a terminal, or occasional log lines.

    Notes are printed even if progress is not `enabled`. `said` holds those already printed, so that
    each appears once.
    """
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    drawn = enabled and console.is_terminal and not console.is_dumb_terminal
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=16),
        bars.TextColumn("{task.fields[status]}", markup=False),
        bars.TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    label = printable(label)
    task = bar.add_task(label, total=None, status="")
    notes = set() if said is None else said
    recent: deque[tuple[float, int]] = deque()
    logged = monotonic()

    def report(progress: Progress) -> None:
        nonlocal logged
        if progress.note:
            if progress.note not in notes:
                notes.add(progress.note)
                console.print(printable(progress.note))
            return
        status = _status(progress, recent)
        if drawn:
            # rich stops a task's clock when it reaches its total, as the warm-up would. The small
            # excess prevents that.
            total = progress.total + 1e-6 if progress.total else None
            bar.update(task, total=total, completed=progress.done, status=status)
        elif enabled and monotonic() - logged >= _LOG_SECONDS:
            logged = monotonic()
            print(f"{label}: {status}", file=sys.stderr, flush=True)

    with bar if drawn else contextlib.nullcontext():
        yield report


def _status(progress: Progress, recent: deque[tuple[float, int]]) -> str:
    count = f"{progress.done}/{progress.total}" if progress.total else f"{progress.done} done"
    if progress.stage != "running":
        recent.clear()
        return f"{progress.stage}, {count}" if progress.total else progress.stage
    now = monotonic()
    while len(recent) > 1 and now - recent[0][0] > _RATE_SECONDS:
        recent.popleft()
    parts = [count, f"{progress.in_flight} in flight"]
    if recent and now > recent[0][0]:
        parts.append(f"{max(progress.tokens - recent[0][1], 0) / (now - recent[0][0]):,.0f} tok/s")
    if progress.failed:
        parts.append(f"{progress.failed} failed")
    recent.append((now, progress.tokens))
    return ", ".join(parts)
