"""Checks and writes the files that a user names as a command's output."""

import os
from pathlib import Path

from redline.lab.errors import FileError, file_errors
from redline.spec.files import write_atomically


def check_writable(path: Path, *others: str | Path | None) -> None:
    """Raises before a long run what writing the file would raise after it. Creates nothing."""
    if os.path.realpath(path) in (os.path.realpath(os.path.expanduser(o)) for o in others if o):
        raise FileError(f"{path} is named twice, and would be overwritten; name another file")
    if os.path.isdir(path):
        raise FileError(f"{path} is a folder; name a file")
    if not os.path.isdir(path.parent):
        raise FileError(f"{path} cannot be written: there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise FileError(f"{path} cannot be written: Permission denied")


def write_whole(path: Path, text: str) -> None:
    """Writes UTF-8 atomically: an older file stays as it was until the new one is complete."""
    with file_errors(path, "written"):
        write_atomically(path, text.encode(errors="replace"))
