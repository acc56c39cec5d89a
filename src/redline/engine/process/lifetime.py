"""What `redline serve` does to its own process, so that it can stop cleanly at any moment."""

import atexit
import ctypes
import os
import signal
import stat
import sys
from contextlib import suppress
from typing import NoReturn

import psutil

from redline.engine.process.stderr_relay import StderrRelay

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM

_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 30  # a killed process can take seconds to give back its memory


def own_process() -> None:
    """Call once, from the main thread, before any other thread or child starts.

    From then on, standard error never blocks, and no child or grandchild outlives this process's
    exit. SIGINT and SIGTERM exit at once with status 0, except while the HTTP server handles them.
    """
    _open_standard_streams()
    # A file never blocks, and writing it directly keeps the last words of a process that crashes.
    relay = None if stat.S_ISREG(os.fstat(2).st_mode) else StderrRelay()
    if sys.platform == "linux":  # a rank whose core has died becomes our child, and not init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # A shell's `exec redline serve 2> >(tee log)` leaves us a child that is not ours to end.
    inherited = set(psutil.Process().children())

    def clean_up() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        while children := set(psutil.Process().children()) - inherited:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            if psutil.wait_procs(children, _KILL_SECONDS)[1]:
                break
        if relay:
            relay.close()

    def exit_at_once(*_: object) -> NoReturn:
        """An exception would not do: imports and finalizers can swallow one, or change its type."""
        try:
            with suppress(OSError):
                os.write(2, b"The server has stopped.\n")
            clean_up()
        finally:
            os._exit(0)

    atexit.register(clean_up)
    for number in STOP_SIGNALS:
        signal.signal(number, exit_at_once)


def _open_standard_streams() -> None:
    """A closed stream's descriptor would go to the next socket, which would then get the log."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)
