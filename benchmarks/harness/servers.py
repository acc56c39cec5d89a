"""Runs the servers of an HTTP benchmark one after another, and keeps results if one fails."""

import argparse
import contextlib
import json
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.harness.dialects import SGLANG, Dialect, generate
from benchmarks.harness.shapes import write_config
from redline.lab.compare.live.command import Command
from redline.lab.compare.live.launch import launched
from redline.spec.files import raise_open_file_limit

REDLINE = "redline.launch_server"
_START_SECONDS = 900  # a peer compiles for minutes at its first start
_INTERRUPTED = "interrupted"
_FIRST_PROMPT = [*range(100, 116)]
_THIS_PYTHON = Command((sys.executable,))

Runs = dict[str, dict[str, Any]]  # by the server's name


class Server(NamedTuple):
    """One configuration to run, as `python -m module` with these flags.

    `lacks` lists the optimizations that a peer goes without, which the output must disclose.
    """

    name: str
    module: str
    flags: list[str]
    lacks: Sequence[str] = ()
    peer: bool = False
    variables: tuple[tuple[str, str], ...] = ()  # of its environment
    python: Command = _THIS_PYTHON
    dialect: Dialect = SGLANG


class Folders(NamedTuple):
    """Two folders with the same model's config, in the forms that Redline and its peers need."""

    ours: Path
    peers: Path

    def of(self, server: Server) -> Path:
        return self.peers if server.peer else self.ours


def add_server_options(arguments: argparse.ArgumentParser) -> None:
    arguments.add_argument("--layers", type=int, help="default: all")
    arguments.add_argument("--flags", default="", help="more flags for Redline")


@contextlib.contextmanager
def model_folders(options: argparse.Namespace, config: Path | None = None) -> Iterator[Folders]:
    """Both hold the model that the options name, or else a copy of `config`."""
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as peers:
        folders = Folders(Path(ours), Path(peers))
        for folder, peer in (folders.ours, False), (folders.peers, True):
            if config:
                shutil.copyfile(config, folder / "config.json")
            else:
                write_config(folder, options.weights, options.model, options.layers, peer=peer)
        yield folders


def serving(
    module: str, folder: Path, flags: Sequence[str], *, tokenizer: bool = False
) -> contextlib.AbstractContextManager[httpx.Client]:
    """As `started`, for a server that needs nothing but flags."""
    return started(Server(module, module, [*flags]), folder, tokenizer=tokenizer)


@contextlib.contextmanager
def started(server: Server, folder: Path, *, tokenizer: bool = False) -> Iterator[httpx.Client]:
    """Runs a server with random weights on loopback. Its log goes to standard error afterwards."""
    words = [*server.python.words, "-m", server.module, server.dialect.model_flag, str(folder)]
    words += ["--load-format", "dummy", *["--skip-tokenizer-init"] * (not tokenizer)]
    # Random weights soon repeat themselves, so drafts would flatter. A later flag can ask for them.
    words += ["--speculative-algorithm", "NONE"] * (server.module == REDLINE)
    variables = *server.variables, *server.python.variables
    command = Command((*words, "--host", "127.0.0.1", *server.flags), variables)
    # The peers ask for 65,535 open files, and keep the usual 1,024 if the hard limit is lower.
    raise_open_file_limit()
    with (
        tempfile.NamedTemporaryFile("r", errors="replace") as log,
        httpx.Client(timeout=_START_SECONDS, trust_env=False, verify=False) as client,
    ):
        try:
            route = server.dialect.ready_route
            launch = launched(
                command, None, _START_SECONDS, log_path=Path(log.name), ready_route=route
            )
            with launch as (url, _):
                client.base_url = url
                yield client
        finally:
            print(log.read(), end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def first_token(
    server: Server, folders: Folders, results: dict[str, Any]
) -> Iterator[httpx.Client]:
    """Starts a server, stores its seconds to the first token in `results`, and yields a client."""
    began = time.perf_counter()
    with started(server, folders.of(server)) as client:
        generate(client, server.dialect, [_FIRST_PROMPT], 1)
        results["seconds"] = time.perf_counter() - began
        results["phases"] = server.dialect.start_phases(client)
        yield client


def run_servers(servers: Sequence[Server], run: Callable[[Server, dict[str, Any]], None]) -> Runs:
    """Calls `run` for each server, and returns all results.

    `run` stores its results as it goes, so they survive a failure, Ctrl-C or SIGTERM.
    """
    runs: Runs = {}
    results: dict[str, Any] = {}
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for server in servers:
            results = {"peer": server.peer, "flags": server.flags, "lacks": server.lacks}
            runs[server.name] = results
            try:
                run(server, results)
            except Exception as error:
                results["error"] = f"{type(error).__name__}: {error}".splitlines()[0]
            # Print them now, so that the log has the figures even if this process is killed.
            print(f"Done with {server.name}: {json.dumps(results)}", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        results["error"] = _INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, usual)
    return runs


def describe_start(start: dict[str, Any]) -> str:
    phases = ", ".join(f"{name} {seconds:.1f}" for name, seconds in start["phases"].items())
    return f"{start['seconds']:.1f} s from launch to first token" + f" ({phases})" * bool(phases)


def finish(
    options: argparse.Namespace, document: dict[str, Any], runs: Runs, table: list[str]
) -> None:
    """Prints the table and how each server ran.

    Exits with 1 if Redline failed or we were stopped.
    """
    lines = [*table, ""]
    lines += [f"{name}: {describe_start(run)}" for name, run in runs.items() if "seconds" in run]
    for name, run in runs.items():
        if run["peer"]:
            lines += [f"{name} ran with: {shlex.join(run['flags'])}"]
            lines += [f"{name} lacks: {'; '.join(run['lacks'])}"]
    failed = {name: run for name, run in runs.items() if "error" in run}
    lines += [f"{name} did not finish: {run['error']}" for name, run in failed.items()]
    print("\n".join(lines), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps(document | {"runs": runs}), flush=True)
    if any(not run["peer"] or run["error"] == _INTERRUPTED for run in failed.values()):
        sys.exit(1)
