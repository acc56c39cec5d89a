"""Shows on standard error the progress of a long job, such as loading or quantizing."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def show_progress(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds to the work done. A log gets plain lines in place of a bar."""
    if sys.stderr.isatty():
        console = Console(stderr=True)
        with Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(action, total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            print(f"{action}: {done / total:.0%}", file=sys.stderr, flush=True)
            last_line = time.monotonic()

    yield advance
