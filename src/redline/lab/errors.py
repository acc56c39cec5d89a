"""The lab's errors. Bad flags raise `SettingError`, as everywhere."""

from redline.spec.errors import RedlineError

__all__ = ["FileError", "UnreachableError"]


class FileError(RedlineError):
    """A record or dataset file cannot be read or written."""


class UnreachableError(RedlineError):
    """A server does not answer, or is not ready. Commands exit with status 3."""
