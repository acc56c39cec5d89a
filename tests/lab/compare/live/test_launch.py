import shlex
import signal
import socket
import subprocess
import sys
import time

import httpx
import psutil
import pytest

from redline.lab.compare.live import launch
from redline.lab.compare.live.command import Command
from redline.lab.errors import UnreachableError
from redline.spec.errors import SettingError

# Loads for three health checks, and has a worker in another session that ignores SIGTERM.
SERVER = """
import http.server, os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not (worker := os.fork()):
    os.setsid()
    time.sleep(120)
    sys.exit()
signal.signal(signal.SIGTERM, signal.SIG_DFL)
class Handler(http.server.BaseHTTPRequestHandler):
    checks = 0
    def do_GET(self):
        Handler.checks += self.path == "/health"
        self.send_response(503 if self.path == "/health" and Handler.checks <= 3 else 200)
        self.end_headers()
        self.wfile.write(f"{os.getpid()} {worker} {Handler.checks}".encode())
port = int(os.environ.get("LISTEN") or sys.argv[sys.argv.index("--port") + 1])
http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


def python(script, rest="", variables=""):
    return Command.parse(f"{variables} {shlex.join([sys.executable, '-c', script])} {rest}")


def start(command, timeout=120):
    return launch.launched(command, None, timeout)


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("variables", ["", "LISTEN={port}"])
def test_a_server_is_used_once_healthy_and_leaves_no_process(monkeypatch, variables):
    monkeypatch.setattr(launch, "_GRACE_SECONDS", {signal.SIGTERM: 0.05, signal.SIGKILL: 120})
    with pytest.raises(KeyboardInterrupt), start(python(SERVER, "", variables)) as (url, _):
        *pids, checks = map(int, httpx.get(url, trust_env=False, timeout=60).text.split())
        assert checks == 4
        assert not any(map(ended, pids))
        raise KeyboardInterrupt
    assert all(map(ended, pids))


def test_a_port_that_is_given_is_passed_on(monkeypatch):
    monkeypatch.setattr(launch, "_GRACE_SECONDS", {signal.SIGTERM: 0.05, signal.SIGKILL: 120})
    port = launch._free_port()
    with launch.launched(python(SERVER), port, 60) as (url, process):
        assert url.endswith(f":{port}") and process.args[-2:] == ["--port", str(port)]


def test_a_server_stops_when_its_launcher_is_killed():
    script = """
import os, sys
from redline.lab.compare.live import command, launch
server = command.Command(("/bin/sh", "-c", "echo $$; exec sleep 120 # {port}"))
def waiting(state):
    if (pid := state.split()[-1]).isdecimal():
        print(pid, flush=True)
        os.kill(os.getpid(), 9)
launch.launched(server, None, 120, waiting).__enter__()
"""
    killed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE)
    assert killed.returncode == -signal.SIGKILL
    deadline = time.monotonic() + 60
    while not ended(int(killed.stdout)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_server_that_is_already_there_is_not_measured_instead():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = python("", f"--port={taken.getsockname()[1]}")
        with pytest.raises(SettingError, match="already listens"), start(command):
            pass


def test_a_crash_is_reported_with_its_last_output_as_plain_text():
    script = r"import sys; print('key', *sys.argv[2:4]); sys.exit('\x1b[2Jout of memory')"
    with (
        pytest.raises(UnreachableError) as caught,
        start(python(script, "--api-key sesame simsim")),
    ):
        pass
    assert "exited with status 1" in str(caught.value)
    assert str(caught.value).endswith(r"key [hidden] [hidden] | \x1b[2Jout of memory")


def test_a_server_that_never_answers_is_given_up():
    before = set(psutil.Process().children())
    with (
        pytest.raises(UnreachableError, match="raise --launch-timeout"),
        start(python("import time; time.sleep(120)"), timeout=0.1),
    ):
        pass
    assert set(psutil.Process().children()) <= before


def test_a_missing_program_is_named():
    with pytest.raises(SettingError, match="cannot run /no/such"), start(Command.parse("/no/such")):
        pass


@pytest.mark.parametrize(
    ("text", "given", "address"),
    [
        ("serve", None, ("127.0.0.1", None)),
        ("serve", 7, ("127.0.0.1", 7)),
        ("serve --port 1 --host 0.0.0.0 --port=9", None, ("127.0.0.1", 9)),
        ("bash -c 'exec serve --host :: --port 9'", None, ("::1", 9)),
        ("docker run -p {port}:9 image --port 9", None, ("127.0.0.1", None)),
    ],
)
def test_the_address_comes_from_the_command(text, given, address):
    assert launch.listening_address(Command.parse(text), given) == address
