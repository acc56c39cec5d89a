"""Asks the C library to give back the memory that this process has freed."""

import ctypes
from contextlib import suppress


def return_free_memory() -> None:
    """Otherwise glibc keeps the memory that a thread has freed in that thread's own arena."""
    with suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
