"""Turns the signals that stop a process into a KeyboardInterrupt, so that it can clean up."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Self

TERMINATING = (signal.SIGTERM, signal.SIGHUP)  # by default these skip every `finally`


class StopSignals(ExitStack):
    """A context in which the given signals are held back, and raise KeyboardInterrupt at its end.

    Inside `interruptible()` they raise at once, except that a repeated signal does not cut short
    the clean-up after the first. A signal that is ignored, as under nohup, stays ignored.
    """

    def __init__(self, *numbers: signal.Signals) -> None:
        super().__init__()
        # Python runs handlers only in the main thread.
        self._numbers = numbers if threading.current_thread() is threading.main_thread() else ()
        self._received = self._interruptible = False

    def __enter__(self) -> Self:
        self.callback(self._raise_if_received)
        for number in self._numbers:
            if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                self.callback(signal.signal, number, previous)
                signal.signal(number, self._handle)
        return self

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            self._interruptible = True
            self._raise_if_received()
            yield
        finally:
            self._interruptible = False

    def _raise_if_received(self) -> None:
        if self._received:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        cleaning_up = self._received and sys.exception() is not None
        self._received = True
        if cleaning_up or not self._interruptible:
            return
        on_ctrl_c = signal.getsignal(signal.SIGINT)
        if on_ctrl_c == self._handle or not callable(on_ctrl_c):
            raise KeyboardInterrupt
        on_ctrl_c(signal.SIGINT, frame)  # asyncio's handler cancels the main task first
