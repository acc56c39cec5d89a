"""File plumbing that several packages share: decoding, atomic writes and the open-file limit.

The server imports this module before it starts the core's process, so it must be quick to import.
"""

import json
import os
import resource
from contextlib import suppress
from pathlib import Path

_OPEN_FILES = 65536


def text_encoding(head: bytes | bytearray) -> str:
    """The codec of a stream that starts with `head`: UTF-8, or UTF-16 or UTF-32 in either order.

    This is the rule of `json.loads`, so JSON and other text are read alike. The codec drops a BOM.
    """
    return json.detect_encoding(head)


def decode_text(data: bytes | bytearray, errors: str = "strict") -> str:
    """The text of a user's file. A file that is one JSON document needs only `json.loads(data)`."""
    return data.decode(text_encoding(data), errors)


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file in one step, or raises OSError and leaves the old one as it was.

    A symbolic link stays a link, and the file keeps its permissions.
    """
    if path.exists() and not path.is_file():  # a device or a pipe, such as /dev/stdout
        path.write_bytes(data)
        return
    final = Path(os.path.realpath(path))
    temporary = final.with_name(f".redline-{os.urandom(16).hex()}.part")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on no data
        if final.exists():
            temporary.chmod(final.stat().st_mode)
        temporary.replace(final)
    finally:
        temporary.unlink(missing_ok=True)


def raise_open_file_limit() -> int:
    """Lets this process and its future children hold many connections. Returns how many."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _OPEN_FILES
    target = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, target), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
