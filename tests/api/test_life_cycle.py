"""Health, the watchdog, the drain, the key, and faults of our own."""

import asyncio
import socket
import tempfile
from types import SimpleNamespace

import pytest

from redline.api import routes, systemd
from redline.api.server import exposure_warning, watch
from redline.engine.frontend import client
from redline.engine.frontend.native import NativeCall
from redline.engine.frontend.request_state import RequestState
from redline.spec.messages import ProfilerBusy, StepOutputs
from tests.api.limits.test_overload import STREAM, answer, begin_body, until
from tests.api.scripted import PATIENCE
from tests.api.test_streams import open_request, read_events


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    for module in client, routes:
        monkeypatch.setattr(module, "time", clock)
    clock.time = clock.monotonic
    return clock


def health(server):
    return [server.http.get(route).status_code for route in ("/health", "/ready")]


def test_health_fails_while_requests_wait_for_a_silent_engine(clock, server):
    clock.now += 3600  # an idle engine owes nothing
    with open_request(server, "/generate", STREAM):
        submit = server.submitted()
        clock.now += 19
        assert health(server) == [200, 200]
        clock.now += 2
        assert health(server) == [503, 503]
        assert "no step in 21 s" in server.http.get("/health_generate").json()["message"]
        assert 'engine_silent_seconds{model_name="' in server.http.get("/metrics").text
        server.send(submit, server.ids("a"))
        server.settle()
        assert health(server) == [200, 200]


def test_health_fails_while_a_pairs_held_pages_let_no_request_start(server):
    with open_request(server, "/generate", STREAM):
        server.submitted()
        for seconds, status in (19, 200), (21, 503), (0, 200):
            server.tell(StepOutputs(stalled_seconds=seconds))
            server.settle()
            assert health(server) == [status, status]


@pytest.mark.parametrize("finishes", [True, False])
def test_the_watchdog_excuses_a_busy_profiler_for_a_limited_time(clock, server, finishes):
    with open_request(server, "/generate", STREAM):
        server.submitted()
        server.tell(ProfilerBusy(True))
        server.settle()
        clock.now += 100
        assert server.client.silent_seconds() == 0
        server.tell(*[ProfilerBusy(False)] * finishes)
        server.settle()
        clock.now += 30
        assert server.client.silent_seconds() == (30 if finishes else 130)


@pytest.mark.parametrize(("answers", "status"), [(True, 200), (False, 503)])
def test_health_notices_an_engine_that_hangs_while_idle(clock, server, answers, status):
    server.answers_pings = answers
    assert server.http.get("/health").status_code == 200
    server.settle()
    clock.now += 21
    assert server.http.get("/health").status_code == status


def test_clients_that_give_up_and_try_again_do_not_hide_a_hung_engine(clock, server):
    for _ in range(3):
        with open_request(server, "/generate", STREAM):
            server.submitted()
            clock.now += 15
        server.aborted()
        clock.now += 100
    assert server.client.silent_seconds() == 45
    server.begin(watch(server.client, 0.01)).result(PATIENCE)
    assert "--watchdog-timeout" in server.http.get("/health").json()["message"]


def test_health_generate_takes_any_step_of_a_busy_engine(server):
    with open_request(server, "/generate", STREAM):
        server.submitted()
        with socket.create_connection(server.address, PATIENCE) as probe:
            probe.sendall(b"GET /health_generate HTTP/1.1\r\nHost: t\r\n\r\n")
            probe.settimeout(0.01)
            replies = []

            def answered():
                server.tell(StepOutputs())
                try:
                    replies.append(probe.recv(4096))
                except TimeoutError:
                    return False
                return True

            until(answered)
    assert replies[0].startswith(b"HTTP/1.1 200")
    assert server.submits.empty()


def test_a_drain_waits_for_streams_and_for_bodies_that_are_still_arriving(server):
    body = b'{"text": "hi"}'
    with open_request(server, "/generate", STREAM) as stream:
        first = server.submitted()
        late = begin_body(server, len(body), body[:5])
        until(lambda: server.admission.calls == 2)
        drained = server.begin(server.admission.drain())
        until(lambda: server.admission.draining)
        refused = server.http.post("/generate", json=STREAM)
        assert (refused.status_code, refused.headers["Connection"]) == (503, "close")
        server.send(first, server.ids("a"), "length")
        assert read_events(stream)[-1]["text"] == "a"
    late.sendall(body[5:])
    second = server.submitted()
    assert not drained.done()
    server.send(second, server.ids("b"), "length")
    drained.result(PATIENCE)
    assert answer(late)[1]["text"] == "b"


@pytest.mark.parametrize("public_metrics", [False, True])
def test_the_key_guards_every_route_but_health(start, public_metrics):
    server = start(api_key="sesame", public_metrics=public_metrics)
    server.play("a")
    paths = {route.resource.canonical for route in server._runner.app.router.routes()}
    unguarded = {
        path
        for path in paths
        for method in ("GET", "POST")
        if server.http.request(method, path, headers={"x-api-key": "sesam"}).status_code != 401
    }
    assert unguarded == {"/health", "/health_generate", "/ready", *["/metrics"] * public_metrics}


@pytest.mark.parametrize(
    ("address", "key", "warned"),
    [
        ("0.0.0.0", None, True),
        ("::", None, True),
        ("192.0.2.7", None, True),
        ("0.0.0.0", "sesame", False),
        ("127.0.0.2", None, False),
        ("::1", None, False),
        ("::ffff:127.0.0.1", None, False),
    ],
)
def test_listening_beyond_loopback_without_a_key_is_warned_of(address, key, warned):
    assert ("--api-key" in (exposure_warning(address, key) or "")) == warned


@pytest.mark.parametrize(
    ("holder", "method"), [(RequestState, "add"), (RequestState, "end"), (NativeCall, "reply")]
)
def test_a_fault_of_ours_costs_one_request_and_logs_none_of_its_text(
    server, monkeypatch, log, holder, method
):
    private = "a private " + "prompt"

    def broken(*arguments):
        raise KeyError(private)

    server.play("a")
    with monkeypatch.context() as patch:
        patch.setattr(holder, method, broken)
        response = server.http.post("/generate", json={"text": private})
    assert (response.status_code, response.json()["type"]) == (500, "server_error")
    assert server.post("/generate", text="hi")["text"] == "a"
    assert "KeyError" in log.text and "broken" in log.text and private not in log.text
    until(lambda: server.client.live == server.admission.held_bytes == 0)


def test_a_sequence_that_the_engine_fails_is_counted_and_logged(server, log):
    server.play("a", ending="error")
    assert server.http.post("/generate", json={"text": "hi"}).status_code == 500
    assert server.client.stats.failed == 1 and "A request failed: why." in log.text


def test_systemds_watchdog_is_fed_only_for_this_process(monkeypatch):
    async def feed(listener):
        task = asyncio.create_task(systemd.feed_watchdog())
        heard = [await asyncio.get_running_loop().sock_recv(listener, 99) for _ in range(2)]
        task.cancel()
        return heard

    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener,
    ):
        listener.bind(f"{folder}/notify")
        listener.setblocking(False)
        monkeypatch.setenv("NOTIFY_SOCKET", f"{folder}/notify")
        monkeypatch.setenv("WATCHDOG_USEC", "3000")
        monkeypatch.setenv("WATCHDOG_PID", "0")
        asyncio.run(systemd.feed_watchdog())
        with pytest.raises(BlockingIOError):
            listener.recv(99)
        monkeypatch.delenv("WATCHDOG_PID")
        assert asyncio.run(feed(listener)) == [b"WATCHDOG=1"] * 2
