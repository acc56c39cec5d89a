"""Starts a server with random weights on loopback, and stops it again."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx
import psutil

_START_SECONDS = 900  # SGLang compiles for minutes at its first start
_POLL_SECONDS = 0.05


@contextlib.contextmanager
def serving(
    module: str, folder: Path, flags: Sequence[str], *, tokenizer: bool = False
) -> Iterator[httpx.Client]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", module, "--model-path", str(folder), "--load-format", "dummy"]
    command += [] if tokenizer else ["--skip-tokenizer-init"]
    command += ["--host", "127.0.0.1", "--port", str(port), *flags]
    server = subprocess.Popen(command, stdout=sys.stderr)
    try:
        url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=url, timeout=_START_SECONDS, trust_env=False) as client:
            _wait_until_ready(client, server)
            yield client
    finally:
        if server.poll() is None:
            family = [
                *psutil.Process(server.pid).children(recursive=True),
                psutil.Process(server.pid),
            ]
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(family, timeout=5)  # until the card's memory is free again
        server.wait()


def _wait_until_ready(client: httpx.Client, server: subprocess.Popen) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if client.get("/server_info").is_success:
                return
        time.sleep(_POLL_SECONDS)
    raise RuntimeError("the server did not start; its log is above")
