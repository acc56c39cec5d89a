"""The lab's own errors. A bad flag raises `SettingError`, as in the rest of the project."""

import contextlib
from collections.abc import Iterator

from redline.spec.errors import RedlineError


class FileError(RedlineError):
    """A record or dataset file cannot be read or written."""


class UnreachableError(RedlineError):
    """A server does not answer, or is not ready. Commands exit with status 3."""


@contextlib.contextmanager
def file_errors(name: object, verb: str) -> Iterator[None]:
    """Turns an OSError into a FileError that names the file. `verb` is "read" or "written"."""
    try:
        yield
    except OSError as error:
        raise FileError(f"{name} cannot be {verb}: {error.strerror}") from None
