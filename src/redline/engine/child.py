"""The core's own process. The launch comes on standard input; the argument is the socket."""

import gc
import os
import select
import socket
import sys
import threading
from pathlib import Path

import msgspec

from redline.engine.core import load_worker, run_core
from redline.engine.crew import StepRunner
from redline.engine.launch import Launch
from redline.engine.step_log import configure_logging
from redline.spec.settings import Settings
from redline.spec.shape import ModelShape
from redline.worker.config import WorkerConfig


def _exit_on_hangup(descriptor: int) -> None:
    """The step loop would notice too, but not while the model loads or a step is stuck."""
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    poll.poll()
    os._exit(0)


def _load_and_freeze(config: WorkerConfig) -> StepRunner:
    worker = load_worker(config)
    # Otherwise each full collection would walk all of torch's objects, between two steps.
    gc.collect()
    gc.freeze()
    return worker


def _main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    watched = os.dup(connection.fileno())
    threading.Thread(target=_exit_on_hangup, args=(watched,), daemon=True).start()
    folder, shape, settings = msgspec.msgpack.decode(
        sys.stdin.buffer.read(), type=tuple[bytes, ModelShape, Settings]
    )
    configure_logging(settings.log_level)
    launch = Launch(Path(os.fsdecode(folder)), shape, settings)
    served = run_core(launch, connection, _load_and_freeze)
    sys.stderr.flush()
    os._exit(0 if served else 1)  # tearing torch down takes seconds and frees nothing more


if __name__ == "__main__":
    _main()
