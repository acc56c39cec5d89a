"""Keeps a standard error that nobody reads from blocking the server.

The relay works on the file descriptor and not on `logging`. So it also covers warnings, progress
bars, what C libraries print, and every child process, since children inherit the descriptor.
"""

import fcntl
import os
import select
import sys
import termios
import threading
import time
import tty
from contextlib import suppress

_STDERR = 2
_BUFFER_BYTES = 1 << 19
_PIPE_BYTES = 1 << 20  # the largest pipe that Linux gives an ordinary user by default
_EXIT_SECONDS = 2.0


class StderrRelay:
    """Replaces standard error with a pipe that is always read, and copies it to the original.

    One thread reads the pipe into a bounded buffer, and another writes the buffer out, so only the
    second can block. A full buffer drops its oldest lines, and the log then says how many.
    """

    def __init__(self) -> None:
        self._target = os.dup(_STDERR)
        self._source, inlet = _pseudo_terminal() if os.isatty(_STDERR) else os.pipe()
        _enlarge(inlet)  # absorbs output while this process is too busy to run the reading thread
        os.dup2(inlet, _STDERR)
        os.close(inlet)
        self._buffer = bytearray()
        self._dropped_lines = 0
        self._has_ended = False
        self._changed = threading.Condition()
        self._writer = threading.Thread(target=self._write, name="redline-log-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="redline-log-reader", daemon=True).start()

    def close(self) -> None:
        """Writes the last lines, and waits only briefly for that. Stop the children first."""
        with suppress(OSError, RuntimeError, ValueError):  # a signal may have interrupted a write
            sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDERR)  # the reading thread then sees the end
        _enlarge(self._target)  # a pipe that is read only after the exit then holds the buffer too
        self._writer.join(_EXIT_SECONDS)

    def _read(self) -> None:
        with suppress(OSError):  # a pseudo-terminal ends with EIO
            while data := os.read(self._source, 1 << 16):
                with self._changed:
                    self._buffer += data
                    if (excess := len(self._buffer) - _BUFFER_BYTES) > 0:
                        cut = self._buffer.find(b"\n", excess) + 1 or excess
                        self._dropped_lines += self._buffer.count(b"\n", 0, cut)
                        del self._buffer[:cut]
                    self._changed.notify()
        with self._changed:
            self._has_ended = True
            self._changed.notify()

    def _write(self) -> None:
        while data := self._next_lines():
            with suppress(OSError):  # the reader has gone, or the disk is full
                while data:
                    select.select([], [self._target], [])  # the descriptor may be non-blocking
                    data = data[os.write(self._target, data) :]

    def _next_lines(self) -> bytes:
        """Waits for output, and returns what a pipe takes in one piece. Empty at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._buffer or self._has_ended)
            dropped, self._dropped_lines = self._dropped_lines, 0
            size = self._buffer.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF
            lines = bytes(self._buffer[:size])
            del self._buffer[:size]
        if not dropped:
            return lines
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        notice = f"[{now}] {dropped} log lines were dropped, because standard error was not read.\n"
        return notice.encode() + lines


def _pseudo_terminal() -> tuple[int, int]:
    """Used where standard error is a terminal, so that progress bars still see one."""
    source, inlet = os.openpty()
    tty.setraw(inlet)
    termios.tcsetwinsize(inlet, termios.tcgetwinsize(_STDERR))
    return source, inlet


def _enlarge(pipe: int) -> None:
    with suppress(AttributeError, OSError):  # only pipes have a size, and only on Linux
        if fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) < _PIPE_BYTES:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
