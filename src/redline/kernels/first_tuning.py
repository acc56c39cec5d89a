"""Tunes a model's most used tiles at its first start on a card for which no table ships."""

import fcntl
import hashlib
import logging
import time
from collections.abc import Callable, Sequence

import torch

from redline.kernels.cuda.runtime import Runtime
from redline.kernels.disk_cache import cache_folder, read_cached, write_cached
from redline.kernels.gpu import GpuKernels
from redline.kernels.ops.gemm import table
from redline.kernels.tuning import Workload, tune_most_used
from redline.spec.errors import SettingError

_SECONDS = 50.0  # the compiles or the trials that are then under way end within the minute
_log = logging.getLogger(__name__)


def tune_new_card(
    runtime: Runtime, model: str, workloads_for: Callable[[GpuKernels], Sequence[Workload]]
) -> None:
    """Adds to the user's table, once for each card and each text that describes a `model`.

    Of several ranks with the same card, one tunes while the others wait. A failure costs only
    speed, so it warns.
    """
    card, path = runtime.card, table.user_table(runtime.card)
    digest = hashlib.sha256(repr((card.name, str(path), model)).encode()).hexdigest()[:32]
    record = cache_folder() / "tuning" / f"done-{digest}"
    if (table.SHIPPED / table.file_name(card)).exists() or read_cached(record):
        return
    deadline = time.monotonic() + _SECONDS
    try:
        table.check_updatable(path, card)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if read_cached(record) or time.monotonic() > deadline:
                return
            _log.info(
                "Tuning the most used tiles on %s for a minute. This is done once.", card.name
            )
            kernels, tuned = GpuKernels(runtime), table.read_table(path)
            for choice in tune_most_used(kernels, workloads_for(kernels), tuned, deadline):
                table.update_table(path, card, {choice.gemm: choice.tile})
            write_cached(record, f"{card.name}\n".encode())
            count = len(table.read_table(path)) - len(tuned)
            _log.info("Added %d tiles to %s. `redline tune` does the rest.", count, path)
    except (SettingError, OSError, torch.OutOfMemoryError) as error:
        _log.warning("The tiles are not tuned: %s", str(error).partition("\n")[0])
