"""Streams a log's lines from a file or a pipe, gzipped or not, and optionally as it grows."""

import contextlib
import gzip
import io
import os
import select
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from redline.lab.errors import FileError
from redline.spec.files import text_encoding

MAX_LINE = 2**17  # characters; the rest of a longer line is dropped
_MAX_HOLES = 2**31
_POLL_SECONDS = 0.2
_HEAD_BYTES = 6
_PACKED = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"BZh9": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}


class Lines:
    """An iterable of a file's lines, in constant memory. The path "-" is standard input.

    With `waiting`, it follows the file as `tail -F` does, and calls `waiting` while there is no
    data.
    """

    def __init__(self, path: str, waiting: Callable[[], None] | None = None) -> None:
        self.name = "standard input" if path == "-" else path
        self.damage: str | None = None  # why reading stopped early
        self._path, self._waiting = os.path.expanduser(path), waiting

    def __iter__(self) -> Iterator[str]:
        """Yields each line with its ending, which is a bare CR after a progress bar."""
        try:
            with contextlib.closing(self._open()) as file:
                text, whole, holes = self._decoded(file), True, 0
                while line := text.readline(MAX_LINE):
                    if line[0] == "\0":  # truncating a log in use leaves a run of NULs
                        holes += len(line)
                        if holes > _MAX_HOLES:
                            raise ValueError(f"it has more than {_MAX_HOLES >> 30} GiB of NULs")
                        if not (line := line.lstrip("\0") if line[-1] != "\0" else ""):
                            continue
                    if whole:
                        yield line
                    whole = line[-1] in "\r\n"
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.damage = "the gzip data is cut short or damaged, so only its start was read"
        except OSError as error:
            raise FileError(f"{self.name} cannot be read: {error.strerror}") from None
        except ValueError as error:  # also raised for a NUL in the path, and by a decoder
            raise FileError(f"{self.name} cannot be read: {error}") from None

    def _open(self) -> io.RawIOBase:
        if self._path == "-":
            file = io.FileIO(sys.stdin.fileno(), closefd=False)
        else:
            file = io.FileIO(self._path)
        return _Growing(file, self._waiting) if self._waiting else file

    def _decoded(self, file: io.RawIOBase) -> io.TextIOWrapper:
        source = _Peeked(file.read)
        if source.head.startswith(b"\x1f\x8b"):
            source = _Peeked(gzip.GzipFile(fileobj=io.BufferedReader(source)).read1)
        for magic, kind in _PACKED.items():
            if source.head.startswith(magic):
                raise FileError(f"{self.name} is a {kind} file; unpack it, or pipe it in with -")
        # A log that was truncated while in use starts with NULs, which are not UTF-32.
        encoding = text_encoding(source.head) if any(source.head[:4]) else "utf-8"
        return io.TextIOWrapper(io.BufferedReader(source), encoding, "replace", newline="")


class _Peeked(io.RawIOBase):
    """A stream whose first bytes can be inspected in `head`, and are still read afterwards."""

    def __init__(self, read: Callable[[int], bytes | None]) -> None:
        self._read, self.head = read, b""
        while len(self.head) < _HEAD_BYTES and (data := read(_HEAD_BYTES - len(self.head))):
            self.head += data
        self._unread = self.head

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._read(len(buffer)) or b""
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        return len(data)


class _Growing(io.RawIOBase):
    """A stream that waits at the end of a file, and ends only when a pipe is closed.

    If the file is truncated or replaced, as by log rotation, reading starts again at its beginning.
    """

    def __init__(self, file: io.FileIO, waiting: Callable[[], None]) -> None:
        self._file, self._waiting = file, waiting

    def close(self) -> None:
        self._file.close()

    def readinto(self, buffer: Any) -> int:
        while True:
            if select.select([self._file], [], [], _POLL_SECONDS)[0]:
                status = os.fstat(self._file.fileno())
                if (count := self._file.readinto(buffer)) or not stat.S_ISREG(status.st_mode):
                    return count or 0
                time.sleep(_POLL_SECONDS)
                self._notice_rotation()
            self._waiting()

    def _notice_rotation(self) -> None:
        status, name = os.fstat(self._file.fileno()), self._file.name
        if status.st_size < self._file.tell():
            self._file.seek(0)
        elif status.st_size == self._file.tell() and isinstance(name, str):
            with contextlib.suppress(FileNotFoundError):  # the new file may not exist yet
                if not os.path.samestat(status, os.stat(name)):
                    old, self._file = self._file, io.FileIO(name)
                    old.close()
