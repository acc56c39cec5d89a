"""Asks the C library to give back the memory that this process has freed."""

import ctypes
from contextlib import suppress


def return_free_memory() -> None:
    """glibc keeps what a thread has freed for that thread, where no other work can use it."""
    with suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
