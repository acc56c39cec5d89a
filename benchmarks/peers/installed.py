"""Finds out which peers to run, and what their interpreters can import.

The peers' dependencies conflict with each other's, so each may have its own interpreter.
"""

import argparse
import functools
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from redline.lab.compare.live.command import Command
from redline.spec.errors import SettingError

PEERS = {"sglang": "SGLang", "vllm": "vLLM"}  # by their packages' names
_FIND = """import importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
print(spec.submodule_search_locations[0] if spec else "")"""


def add_peer_options(arguments: argparse.ArgumentParser, peers: Sequence[str] = (*PEERS,)) -> None:
    add = arguments.add_argument
    add("--peers", nargs="+", choices=peers, help="default: all that are installed")
    for peer in peers:
        name = PEERS[peer]
        add(f"--{peer}-flags", default="", help=f"more flags for {name}")
        add(f"--{peer}-plain", action="store_true", help=f"never turn on {name}'s opt-in kernel")
        add(
            f"--{peer}-python",
            type=_interpreter,
            default=shlex.quote(sys.executable),
            metavar="COMMAND",
            help=f"the Python that has {name}, after any variables, as in "
            f"'PYTHONPATH=/opt/{peer} python' (default: this one)",
        )


def wanted(options: argparse.Namespace, peer: str) -> bool:
    """Whether to run this peer. One that was asked for by name must be installed."""
    if options.no_peers or peer not in (options.peers or PEERS):
        return False
    python = getattr(options, f"{peer}_python")
    if options.peers and not package_folder(python, peer):
        sys.exit(f"{python.shown} cannot import {peer}; name one that can with --{peer}-python")
    return bool(package_folder(python, peer))


@functools.cache
def package_folder(python: Command, package: str) -> Path | None:
    """Returns where this interpreter has a package, without importing it."""
    variables = os.environ | dict(python.variables)
    try:
        found = subprocess.check_output([*python.words, "-c", _FIND, package], env=variables)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot run {python.shown}: {error}")
    return Path(folder) if (folder := os.fsdecode(found).strip()) else None


def _interpreter(text: str) -> Command:
    try:
        return Command.parse(text)
    except SettingError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
