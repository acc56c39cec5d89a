"""Lets work on a thread notice that its request's client has left."""

import threading
from contextvars import ContextVar

# The server sets this variable for each request body that it reads on a thread.
CLIENT_LEFT: ContextVar[threading.Event | None] = ContextVar("client_left", default=None)


class ClientLeft(BaseException):
    """Like `asyncio.CancelledError`, it is no `Exception`, so no handler takes it for a fault."""


def check_cancelled() -> None:
    """Long work calls this between its parts."""
    if (left := CLIENT_LEFT.get()) and left.is_set():
        raise ClientLeft
