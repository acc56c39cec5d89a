"""Starts the core, in a child process or a thread, and stops it."""

import os
import socket
import subprocess
import threading
from contextlib import suppress

from redline.engine.core.loop import MakeWorker, load_worker, run_core
from redline.engine.launch import Launch
from redline.engine.process.prestart import PrestartedCore, core_sockets

_EXIT_SECONDS = 10


class CoreHandle:
    """The front end's hold on a core that runs in a child process or a thread.

    `socket` carries the messages, and the core's first is `Ready` or `Failed`. The core stops when
    that socket closes.
    """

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


def launch_prestarted(prestarted: PrestartedCore, launch: Launch) -> CoreHandle:
    """Returns without waiting for the model to load."""
    folder = os.fsencode(launch.folder)
    prestarted.launch(
        (folder, launch.shape, launch.settings, launch.fingerprint, launch.cache_identity)
    )
    return CoreHandle(prestarted.socket, prestarted.process)


def start_core_thread(launch: Launch, worker: MakeWorker = load_worker) -> CoreHandle:
    """Runs the core in this process, and returns without waiting for the model to load."""
    ours, theirs = core_sockets()
    thread = threading.Thread(
        target=run_core, args=(launch, theirs, worker), name="redline-core", daemon=True
    )
    thread.start()
    return CoreHandle(ours, thread)
