"""Connections that send no request are closed, and those in use are left alone."""

import contextlib
import resource
import socket

import psutil
import pytest

from redline.api.limits import idle_connections
from tests.api.limits.test_overload import STREAM
from tests.api.scripted import PATIENCE
from tests.api.served import Served
from tests.api.test_streams import open_request, read_events


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(idle_connections, "_SWEEP_SECONDS", 0.02)
    monkeypatch.setattr(idle_connections, "FIRST_REQUEST_SECONDS", 0.5)


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(65536):
            pass
    return True


@pytest.mark.usefixtures("hasty")
def test_silent_and_refused_connections_expire_while_a_stream_and_a_used_one_stay(start):
    server = start(api_key="sesame")
    used = socket.create_connection(server.address, PATIENCE)
    used.sendall(health := b"GET /health HTTP/1.1\r\nHost: t\r\n\r\n")
    assert used.recv(4096).startswith(b"HTTP/1.1 200")
    keyed = {"x-api-key": "sesame"}
    with used, server.http.stream("POST", "/generate", json=STREAM, headers=keyed) as stream:
        submit = server.submitted()
        for sent in (b"", b"GET /hea", b"GET /metrics HTTP/1.1\r\nHost: t\r\n\r\n"):
            with socket.create_connection(server.address, PATIENCE) as silent:
                silent.sendall(sent)
                assert is_closed(silent)
        server.send(submit, server.ids("a"), "length")
        assert "[DONE]" in stream.read().decode()
        used.sendall(health)
        assert used.recv(4096).startswith(b"HTTP/1.1 200")


@pytest.mark.usefixtures("hasty")
def test_a_used_connection_expires_too(server, monkeypatch):
    monkeypatch.setattr(idle_connections, "KEEP_ALIVE_SECONDS", 0.05)
    server.play("a")
    with open_request(server, "/generate", STREAM) as connection:
        assert read_events(connection)[-1]["text"] == "a"
        assert is_closed(connection)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_health_stays_reachable_when_idle_connections_use_up_the_descriptors(tiny_model):
    with Served(tiny_model("llama")) as served, contextlib.ExitStack() as stack:
        pid, base = served.process.pid, served.http.base_url
        most = psutil.Process(pid).num_fds() + 16
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (most, most))
        for _ in range(20):  # each has been used, so only an eviction closes it in time
            client = stack.enter_context(socket.create_connection((base.host, base.port), PATIENCE))
            client.sendall(b"GET /health HTTP/1.1\r\nHost: t\r\n\r\n")
        assert served.http.get("/health", timeout=PATIENCE).status_code == 200
