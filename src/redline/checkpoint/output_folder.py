"""The folder that `redline quantize` writes. It never looks like a checkpoint before it is one.

Files are written to `OUT/incomplete` and moved up at the end, with config.json last. While a run
lives, it holds a lock on a file in `incomplete`. A lock file that nobody holds marks what a killed
run left, and the next run removes that. No other file is ever removed.
"""

import fcntl
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from safetensors import SafetensorError

from redline.checkpoint.hub import NAMED_TEMPLATES, SMALL_FILES
from redline.checkpoint.shards import INDEX
from redline.spec.errors import CheckpointError
from redline.spec.signals import TERMINATING, StopSignals

# Serving does not read these, but other tools and the model's licence need them in a copy.
EXTRA_FILES = (
    *("added_tokens.json", "merges.txt", "tokenizer.model", "vocab.json"),
    *("LICENSE", "NOTICE"),
)

_STAGING, _LOCK, _CONFIG = "incomplete", ".redline-lock", "config.json"
# Patterns for all that a run creates in the staging folder.
_STAGED = (
    *(_LOCK, *SMALL_FILES, *EXTRA_FILES, NAMED_TEMPLATES, os.path.dirname(NAMED_TEMPLATES)),
    *("shard-[0-9]*", "model.safetensors", "model-?????-of-?????.safetensors", INDEX),
    ".tmp??????",  # safetensors writes a shard under such a name first
)


def refuse_occupied(out: Path) -> None:
    """Raises unless `out` is new, is empty, or holds only the files of an unfinished run."""
    with _naming_write_errors(out):
        with suppress(FileNotFoundError):
            os.listdir(out)  # raises for a file or an unreadable folder, which rglob would skip
        for path, ours in _contents(out):
            if not ours:
                raise CheckpointError(
                    f"{out} is not empty (it holds {path.relative_to(out)}); "
                    "give a new or empty folder, or remove it"
                )


@contextmanager
def new_checkpoint(out: Path) -> Iterator[Path]:
    """Yields the staging folder. After an error or a signal, `out` is either whole or gone."""
    staging = out / _STAGING
    with (
        StopSignals(signal.SIGINT, *TERMINATING) as signals,
        _naming_write_errors(out),
        ExitStack() as cleanup,
    ):
        refuse_occupied(out)
        created = [folder for folder in (out, *out.parents) if not folder.exists()]
        cleanup.callback(_remove_if_empty, staging, *created)
        staging.mkdir(parents=True, exist_ok=True)
        cleanup.enter_context(_locked(out))
        refuse_occupied(out)  # another run may have finished since the first check
        _remove_unfinished(out)
        with signals.interruptible():
            yield staging
            for path in filter(Path.is_file, staging.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        _move_up(staging)


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Keeps other runs out of `out`, and at its end removes whatever is unfinished."""
    lock = out / _STAGING / _LOCK
    existed = lock.exists()
    with lock.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            alone = os.path.samestat(os.fstat(file.fileno()), lock.stat())
        except (BlockingIOError, FileNotFoundError):
            alone = False
        except OSError:  # without locks, as on some cluster file systems, any run may be alive
            alone = not existed
        if not alone:
            raise CheckpointError(
                f"another `redline quantize` is writing {out}; give another folder, or remove "
                "this one if that run has ended"
            )
        try:
            yield
        finally:
            _remove_unfinished(out)
            lock.unlink(missing_ok=True)


def _move_up(staging: Path) -> None:
    """The lock file lists what moves, so that a run killed halfway through leaves a record."""
    (staging / _LOCK).write_bytes(
        b"\n".join(bytes(path.relative_to(staging)) for path in staging.rglob("*"))
    )
    for name in sorted(set(os.listdir(staging)) - {_LOCK}, key=lambda name: name == _CONFIG):
        (staging / name).rename(staging.parent / name)


def _contents(out: Path) -> Iterator[tuple[Path, bool]]:
    """Each path under `out`, and whether an unfinished run made it."""
    staging = out / _STAGING
    marked = not staging.is_symlink() and (staging / _LOCK).is_file()
    moved = []
    if marked and not (out / _CONFIG).exists():  # once config.json has moved, the run has finished
        listed = os.fsdecode((staging / _LOCK).read_bytes()).splitlines()
        moved = [out / name for name in listed if not (staging / name).exists()]
    for path in out.rglob("*"):
        if staging in path.parents:
            name = str(path.relative_to(staging))
            ours = marked and any(fnmatchcase(name, pattern) for pattern in _STAGED)
        else:
            ours = path in moved or (path == staging and path.is_dir())
        yield path, ours and not path.is_symlink()


def _remove_unfinished(out: Path) -> None:
    """Leaves the staging folder and its lock file, which is emptied."""
    lock = out / _STAGING / _LOCK
    for path, ours in sorted(_contents(out), reverse=True):  # files come before their folder
        if ours and path.is_dir():
            _remove_if_empty(path)
        elif ours and path != lock:
            path.unlink()
    with suppress(FileNotFoundError):
        os.truncate(lock, 0)


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def _naming_write_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(f"cannot write {out}: {cause}") from None
