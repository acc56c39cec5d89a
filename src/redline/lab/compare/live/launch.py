"""Starts a server from its command, waits until it answers, and stops all its processes after.

`redline compare` and the benchmarks both launch their servers with this.
"""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import httpx
import psutil

from redline.lab.compare.live.command import PORT_MARK, Command
from redline.lab.errors import FileError, UnreachableError, file_errors
from redline.lab.io.redaction import printable, redact_text
from redline.spec.errors import SettingError

_POLL_SECONDS = 0.05
_ANSWER_SECONDS = 25  # SGLang's /health generates a token, and gives up after 20 s
_GRACE_SECONDS = {signal.SIGTERM: 30, signal.SIGKILL: 60}
_LOG_TAIL = 4096
_LOG_LINES = 3


def listening_address(command: Command, port: int | None) -> tuple[str, int | None]:
    """Returns the host and port that the server will use. A port of None means any free one."""
    host = (command.value_of("--host") or "0.0.0.0").strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if command.holds(PORT_MARK):
        return host, port
    if (named := command.value_of("--port")) is None:
        if not port and not command.takes_flags:
            raise SettingError(f"put --port {PORT_MARK} into the shell's script, or give --port")
        return host, port
    if not (named.isdecimal() and len(named) < 6 and 0 < int(named) < 2**16):
        raise SettingError(
            f"a launch command has --port {named}; give a number from 1 to 65535, or leave it out"
        )
    return host, port or int(named)


@contextlib.contextmanager
def launched(
    command: Command,
    port: int | None,
    timeout: float,
    waiting: Callable[[str], None] = lambda state: None,
    log_path: Path | None = None,
    ready_route: str = "/health",
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Runs the server while the context is open, and yields its URL and its process.

    The server is ready once `ready_route` answers, which may take `timeout` seconds. Until then,
    `waiting` is called with its latest line of output. All output is appended to `log_path`.
    """
    host, known = listening_address(command, port)
    port = known or _free_port()
    if _in_use(host, port):
        raise SettingError(
            f"something already listens on port {port}, and would be measured in place of the "
            "launch command; stop it, or use another port"
        )
    filled = command.filled(PORT_MARK, str(port))
    is_told = filled != command or command.value_of("--port") or not command.takes_flags
    words = [*filled.words, *([] if is_told else ["--port", str(port)])]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    with _open_log(log_path) as log:
        begin = os.fstat(log.fileno()).st_size
        try:
            server = subprocess.Popen(
                [os.path.expanduser(word) for word in words],
                env={**os.environ, "PYTHONUNBUFFERED": "1", **dict(filled.variables)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C then reaches only us, and `_stop` ends it
            )
        except OSError as error:
            raise SettingError(f"cannot run {printable(words[0])}: {error.strerror}") from None

        # If this process is killed, the pipe closes and the shell stops the server's process group.
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill -s TERM -- -{server.pid}"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

        def output(lines: int) -> str:
            return _tail(log, begin, lines, command.secrets)

        try:
            for _ in _until_ready(server, url, ready_route, timeout):
                waiting(f"{url}: {output(1)[:80]}")
            yield url, server
        except UnreachableError as error:
            ending = output(_LOG_LINES)
            raise UnreachableError(
                f"{error}; its output ends: {ending}" if ending else str(error)
            ) from None
        finally:
            with watchdog:
                watchdog.kill()
                _stop(server)


def _until_ready(
    server: subprocess.Popen[bytes], url: str, route: str, timeout: float
) -> Iterator[None]:
    """Yields between polls, and ends when the server answers."""
    deadline = time.monotonic() + timeout
    timeout_s = min(timeout, _ANSWER_SECONDS)
    with httpx.Client(base_url=url, timeout=timeout_s, trust_env=False, verify=False) as client:
        while not _ready(client, route):
            if (status := server.poll()) is not None and (status or not _process_tree(server)):
                ended = f"exited with status {status}" if status >= 0 else f"got signal {-status}"
                raise UnreachableError(f"the command {ended} before {url} answered")
            if time.monotonic() > deadline:
                raise UnreachableError(
                    f"{url} was not ready after {timeout:g} s; raise --launch-timeout, or say "
                    "with --port where the server listens"
                )
            yield
            time.sleep(_POLL_SECONDS)


def _ready(client: httpx.Client, route: str) -> bool:
    """Asks /v1/models only if `route` is missing, since SGLang lists models before its warm-up."""
    try:
        answer = client.get(route)
        return answer.is_success or (
            answer.is_client_error and not client.get("/v1/models").is_server_error
        )
    except httpx.HTTPError:
        return False


def _stop(server: subprocess.Popen[bytes]) -> None:
    """Returns once all the server's processes have ended, so that their GPU memory is free."""
    processes = _process_tree(server)
    try:
        _end(processes, signal.SIGTERM)
    finally:  # this also runs after a second Ctrl-C
        _end(processes + _process_tree(server), signal.SIGKILL)
        server.poll()


def _end(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
    deadline = time.monotonic() + _GRACE_SECONDS[number]
    while any(map(_alive, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 5)


def _process_tree(server: subprocess.Popen[bytes]) -> list[psutil.Process]:
    """Returns the live processes in the server's session, and all their descendants.

    The session finds orphans, and the descendants find those that started a new session.
    """
    processes: dict[int, psutil.Process] = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == server.pid and pid not in processes:
                member = psutil.Process(pid)
                processes |= {one.pid: one for one in (member, *member.children(recursive=True))}
    return list(filter(_alive, processes.values()))


def _alive(process: psutil.Process) -> bool:
    """A process shows as a zombie once its main thread ends, while others still hold memory."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _in_use(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except (OSError, UnicodeError):
        return False
    return True


def _open_log(path: Path | None) -> IO[bytes]:
    if path is None:
        return tempfile.TemporaryFile()
    with file_errors(path, "written"):
        if path.exists() and not path.is_file():
            raise FileError(f"--server-log takes a plain file, and {path} is none")
        return path.open("a+b")


def _tail(log: IO[bytes], begin: int, count: int, secrets: list[str]) -> str:
    """Returns the last `count` lines of the log after offset `begin`, with secrets hidden."""
    start = max(os.fstat(log.fileno()).st_size - _LOG_TAIL, begin)
    text = os.pread(log.fileno(), _LOG_TAIL, start).decode(errors="replace")
    # A cut first line is dropped, since it may start in the middle of a secret.
    lines = [line.strip() for line in redact_text(text, secrets).splitlines()[start > begin :]]
    return printable(" | ".join(line[:300] for line in list(filter(None, lines))[-count:]))
