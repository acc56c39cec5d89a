"""Reads and writes the files that only make the next start faster, such as compiled kernels.

Damage to such a file must neither stop a start nor reach the processor as machine code. So each
file ends with a checksum, and one that fails it counts as missing and is written again.
"""

import functools
import hashlib
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from redline.spec.files import write_atomically

_CHECKSUM_BYTES = 32
_log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "redline"


def read_cached(path: Path) -> bytes | None:
    """What `write_cached` stored, or None if the file is missing, unreadable or damaged."""
    with suppress(OSError):
        stored = path.read_bytes() if path.is_file() else b""  # reading a pipe would block
        data, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if hashlib.sha256(data).digest() == checksum:
            return data
    return None


def write_cached(path: Path, data: bytes) -> None:
    """Replaces whatever is at `path`. If that fails, the next start only does the work again."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)  # a replaced file would keep its bad permissions
        write_atomically(path, data + hashlib.sha256(data).digest())
    except OSError as error:
        _warn_once(path.parent, error.strerror)


@functools.cache
def _warn_once(folder: Path, reason: str | None) -> None:
    _log.warning(
        "Cannot write to the cache in %s (%s); the next start will be slow too.", folder, reason
    )
