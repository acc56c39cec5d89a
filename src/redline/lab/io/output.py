"""Writes a file whole, or not at all."""

import os
import shutil
import uuid
from pathlib import Path

from redline.lab.errors import FileError

__all__ = ["write_whole"]


def write_whole(path: Path, text: str) -> None:
    """An older file stays as it was until the new one is complete."""
    data = text.encode(errors="replace")
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(data)
            return
        final = Path(os.path.realpath(path))
        draft = final.with_name(f".redline-{uuid.uuid4().hex}.part")
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if final.exists():
                shutil.copymode(final, draft)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"{path} cannot be written: {error.strerror}") from None
