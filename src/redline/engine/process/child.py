"""The core's process. The launch comes on standard input, and its socket is an argument."""

import gc
import importlib
import os
import select
import socket
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from redline.checkpoint.fingerprint import Fingerprint
from redline.engine.core.loop import LAST_WRITES_SECONDS, load_worker, run_core
from redline.engine.launch import Launch
from redline.engine.logs import configure_logging
from redline.engine.process.prestart import WITH_WORKER
from redline.spec.settings.table import Settings
from redline.spec.shape import ModelShape
from redline.worker.config import WorkerConfig

if TYPE_CHECKING:
    from redline.worker.base import Worker


def _exit_on_hangup(descriptor: int, has_disk_cache: threading.Event) -> None:
    """Exits when the front end goes. The step loop cannot, while it loads or is stuck."""
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    poll.poll()
    if has_disk_cache.is_set():  # the step loop writes the last prompts, and then exits by itself
        time.sleep(LAST_WRITES_SECONDS)
    os._exit(0)


def _import_worker() -> Exception | None:
    """Imports torch and the worker. An error is returned, for the core to report later."""
    gc.disable()  # importing makes few cycles, and collecting would walk every new object often
    try:
        importlib.import_module("redline.worker.start")
    except Exception as error:
        return error
    finally:
        gc.freeze()
        gc.enable()
    return None


def _load_and_freeze(import_error: Exception | None, config: WorkerConfig) -> "Worker":
    if import_error:
        raise import_error
    worker = load_worker(config)
    # Otherwise each full collection would walk all of torch's objects, between two steps.
    gc.collect()
    gc.freeze()
    return worker


def _main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    watched, has_disk_cache = os.dup(connection.fileno()), threading.Event()
    threading.Thread(target=_exit_on_hangup, args=(watched, has_disk_cache), daemon=True).start()
    import_error = _import_worker() if WITH_WORKER in sys.argv else None
    if not (given := sys.stdin.buffer.read()):  # the front end has gone
        os._exit(0)
    folder, shape, settings, fingerprint, identity = msgspec.msgpack.decode(
        given, type=tuple[bytes, ModelShape, Settings, Fingerprint, str]
    )
    if identity:
        has_disk_cache.set()
    configure_logging(settings.log_level)
    launch = Launch(Path(os.fsdecode(folder)), shape, settings, fingerprint, identity)
    served = run_core(launch, connection, partial(_load_and_freeze, import_error))
    sys.stderr.flush()
    os._exit(0 if served else 1)  # tearing torch down takes seconds and frees nothing more


if __name__ == "__main__":
    _main()
