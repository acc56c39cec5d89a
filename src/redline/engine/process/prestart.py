"""The core's process, started before its launch is known.

Importing torch is the longest part of a start, so the child does that while the front end imports
its own modules, finds the model and reads the tokenizer. For that, this module imports little.
"""

import socket
from contextlib import suppress

from redline.engine.ipc.spawn import hand_over, start_module
from redline.spec.files import raise_open_file_limit

WITH_WORKER = "--with-worker"

_SOCKET_BYTES = 4 << 20  # asked for; the kernel may grant less


def core_sockets() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    return ends


class PrestartedCore:
    """The core's process, which imports its modules and then waits for `launch`.

    It touches no device until then, so the front end's measure of free memory does not include it.
    """

    def __init__(self, *, with_worker: bool) -> None:
        """`with_worker` is a guess that the core will run the model itself, and so need torch."""
        raise_open_file_limit()  # before the child starts, so that it inherits the limit
        self.socket, theirs = core_sockets()
        with theirs:
            flags = [WITH_WORKER] * with_worker
            self.process = start_module(
                "redline.engine.process.child", theirs.fileno(), flags=flags
            )
        self._launched = False

    def launch(self, given: object) -> None:
        """From here on, the caller owns `socket` and `process`."""
        hand_over(self.process, given)
        self._launched = True

    def close(self) -> None:
        if not self._launched:
            with self.socket, self.process:
                self.process.kill()
