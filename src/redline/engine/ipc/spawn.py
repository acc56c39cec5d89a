"""Starts one of our modules as a child process."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import msgspec


def spawn(
    module: str, given: object, *descriptors: int, inherited: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Starts `module` with `given` as MessagePack on its input, and descriptors as arguments.

    It also keeps the descriptors in `inherited` open, under their numbers here.
    """
    child = start_module(module, *descriptors, inherited=inherited)
    hand_over(child, given)
    return child


def start_module(
    module: str, *descriptors: int, flags: Sequence[str] = (), inherited: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Starts a child that then waits for `hand_over`. Its arguments: descriptors, then flags."""
    # The child inherits the mask, even while Python is starting. So a signal to the whole group,
    # such as Ctrl-C or systemd's SIGTERM, leaves it running for the parent to drain and stop.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, descriptors), *flags],
            stdin=subprocess.PIPE,
            stdout=2,  # standard output is the parent's alone
            pass_fds=[*descriptors, *inherited],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def hand_over(child: subprocess.Popen[bytes], given: object) -> None:
    assert child.stdin is not None
    # If the child has died already, its closed socket will tell.
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(msgspec.msgpack.encode(given))


def describe_end(status: int) -> str:
    """A child's `returncode`, as the end of a sentence about it."""
    if status >= 0:
        return f"exited with status {status}"
    hint = "; was the machine out of memory?" * (status == -signal.SIGKILL)
    names = {int(number): number.name for number in signal.Signals}  # real-time signals have none
    return f"was ended by {names.get(-status, f'signal {-status}')}{hint}"
