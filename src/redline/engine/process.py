"""Starts the core, in a child process or a thread, and stops it."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec

from redline.engine.core import StepRunner, load_worker, run_core
from redline.engine.launch import Launch
from redline.worker.config import WorkerConfig

_SOCKET_BYTES = 4 << 20  # asked for; the kernel may grant less
_EXIT_SECONDS = 10


class CoreHandle:
    """`socket` carries the messages. The core's first is `Ready` or `Failed`."""

    def __init__(
        self, connection: socket.socket, core: threading.Thread | subprocess.Popen[bytes]
    ) -> None:
        self.socket = connection
        self._core = core

    def close(self) -> None:
        """Stops the core and waits for it. May be called more than once."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        if isinstance(self._core, threading.Thread):
            self._core.join()
            return
        try:
            self._core.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._core.kill()
            self._core.wait()


def start_core(
    launch: Launch,
    *,
    in_process: bool,
    worker: StepRunner | Callable[[WorkerConfig], StepRunner] | None = None,
) -> CoreHandle:
    """Returns without waiting for the model to load.

    `worker` replaces the real one, in a thread only. It is a worker, or makes one from a config.
    """
    if worker is not None and not in_process:
        raise ValueError("a worker can be given only to a core that runs in this process")
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    if not in_process:
        with theirs:
            return CoreHandle(ours, _spawn(launch, theirs))

    def make_worker(config: WorkerConfig) -> StepRunner:
        if worker is None:
            return load_worker(config)
        return worker(config) if callable(worker) else worker

    thread = threading.Thread(
        target=run_core, args=(launch, theirs, make_worker), name="redline-core", daemon=True
    )
    thread.start()
    return CoreHandle(ours, thread)


def _spawn(launch: Launch, connection: socket.socket) -> subprocess.Popen[bytes]:
    # The child inherits the mask, even while Python is starting. So a signal to the whole group,
    # such as Ctrl-C or systemd's SIGTERM, leaves it running for the parent to drain and stop.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "redline.engine.child", str(connection.fileno())],
            stdin=subprocess.PIPE,
            stdout=2,  # standard output is the parent's alone
            pass_fds=[connection.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert child.stdin is not None
    # If the child has died already, the closed socket will tell.
    with suppress(BrokenPipeError), child.stdin:
        folder = os.fsencode(launch.folder)
        child.stdin.write(msgspec.msgpack.encode((folder, launch.shape, launch.settings)))
    return child
