"""Past a limit, a request is turned away at once, and the others go on."""

import http.client
import json
import select
import socket
import sys
import threading
import time

import pytest

from redline.api import tokens
from redline.api.bodies import MAX_BODY_BYTES
from redline.api.limits import admission, body_reader
from redline.api.server import drop_stalled_peers
from redline.spec.messages import Load, StepOutputs
from tests.api.scripted import PATIENCE
from tests.api.test_streams import BODIES, open_request, read_events

STREAM = {"text": "hi", "stream": True}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def begin_body(server, length, sent=b""):
    connection = socket.create_connection(server.address, PATIENCE)
    connection.sendall(b"POST /generate HTTP/1.1\r\nHost: t\r\nContent-Length: %d\r\n\r\n" % length)
    connection.sendall(sent)
    return connection


def answer(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, json.loads(response.read())


def assert_busy(server, cause):
    for route, body in (*BODIES.items(), ("/v1/messages", BODIES["/v1/chat/completions"])):
        response = server.http.post(route, json=body | {"stream": True})
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("limit", [0, 2])
def test_a_full_queue_turns_requests_away_until_one_ends(start, limit):
    server = start(max_running_requests=1, max_queued_requests=limit)
    accepted = [
        (open_request(server, "/generate", STREAM), server.submitted()) for _ in range(1 + limit)
    ]
    assert_busy(server, f"--max-queued-requests {limit}")
    assert server.http.post("/v1/tokenize", json={"prompt": "hi"}).status_code == 200
    assert 'status="503"} 4.0' in server.http.get("/metrics").text
    for connection, submit in accepted:
        server.send(submit, server.ids("a"), "length")
        with connection:
            assert read_events(connection)[-1]["text"] == "a"
    server.play("a")
    assert len(server.post("/generate", text=["hi"] * 9)) == 9  # any room takes a whole batch


def test_requests_that_wait_for_the_cache_count_as_queued(start):
    server = start(max_running_requests=100, max_queued_requests=1)
    with open_request(server, "/generate", STREAM | {"text": ["a", "b"]}):
        server.submitted()
        server.tell(StepOutputs(load=Load(running=1, queued=1)))
        server.settle()
        assert_busy(server, "the queue is full")


def test_a_body_that_is_declared_too_large_is_refused_unread(server):
    assert answer(begin_body(server, MAX_BODY_BYTES + 1))[0] == 413


def test_a_body_of_undeclared_length_is_refused_at_the_limit(server, monkeypatch):
    monkeypatch.setattr(body_reader, "MAX_BODY_BYTES", 1000)
    assert server.http.post("/generate", content=iter([b" " * 600] * 2)).status_code == 413


def test_a_body_that_stops_arriving_is_given_up(server, monkeypatch):
    monkeypatch.setattr(body_reader, "BODY_PAUSE_SECONDS", 0.01)
    status, reply = answer(begin_body(server, 100, b"{"))
    assert (status, reply["message"]) == (408, "POST /generate: the body stopped arriving")


def test_a_body_that_only_trickles_is_given_up(server, monkeypatch):
    monkeypatch.setattr(body_reader, "BODY_PAUSE_SECONDS", 0.2)
    with begin_body(server, 10**6) as connection:
        while not select.select([connection], [], [], 0.02)[0]:
            connection.sendall(b" ")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_bodies_count_against_the_total_and_give_it_back(server, monkeypatch):
    monkeypatch.setattr(admission, "MAX_ADMITTED_BYTES", 100_000)
    with begin_body(server, 200_000, b" " * 70_000):
        until(lambda: server.admission.held_bytes > 90_000)
        assert_busy(server, "too much memory")
    until(lambda: server.admission.held_bytes == server.admission.calls == 0)


def test_a_batch_is_tokenized_no_further_once_its_client_has_left(server, monkeypatch):
    left, encoded, encode = threading.Event(), [], server.processor.tokenizer.encode

    def held(text, **options):
        encoded.append(text)
        assert left.wait(PATIENCE)
        return encode(text, **options)

    monkeypatch.setattr(server.processor.tokenizer, "encode", held)
    with open_request(server, "/generate", {"text": ["some words"] * 1000}):
        until(lambda: encoded)
    until(lambda: server.admission.calls == 0)
    left.set()
    server.play([5])
    server.post("/generate", text="other", padding=" " * 5000)
    assert encoded == ["some words", "other"]


def test_huge_prompts_keep_no_stream_and_no_long_prompt_waiting(start, monkeypatch):
    monkeypatch.setattr(body_reader, "_THREADS_BY_SIZE", {8000: 1, MAX_BODY_BYTES: 1})
    server = start()
    server.play("a")
    release, encode = threading.Event(), server.processor.tokenizer.encode

    def held(text, **options):
        assert text != "huge" or release.wait(PATIENCE)
        return encode(text, **options)

    monkeypatch.setattr(server.processor.tokenizer, "encode", held)
    body = {"text": "huge", "padding": " " * 9000}
    huge = [open_request(server, "/generate", body) for _ in range(40)]
    try:
        until(lambda: server.admission.calls == 40)
        assert server.post("/generate", **STREAM, padding=" " * 5000)[-1]["text"] == "a"
    finally:
        release.set()
    assert [answer(connection)[0] for connection in huge] == [200] * 40


def test_a_prompt_far_too_long_is_refused_after_a_part_of_it(start, monkeypatch):
    server, encoded = start(), []
    tokenizer = server.processor.tokenizer
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "longest_token", 1000)
    monkeypatch.setattr(tokenizer, "encode", lambda t, **o: encoded.append(t) or encode(t, **o))
    response = server.http.post("/generate", json={"text": "x" * 10**6})
    assert response.json()["message"].startswith("text: prompt is too long: 1000000 characters")
    assert sum(map(len, encoded)) < 10**5


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/v1/completions", {"prompt": "hi", "model": "m" * 4097}, "model"),
        ("/v1/messages", BODIES["/v1/chat/completions"] | {"model": "m" * 4097}, "model"),
        (
            "/v1/completions",
            {"prompt": [[1] * 4000] * 2, "n": 128, "echo": True, "logprobs": 64},
            "logprobs",
        ),
        ("/detokenize", {"tokens": [[1] * 60, [1] * 60]}, "tokens"),
    ],
)
def test_a_small_body_cannot_stand_for_a_vast_reply(server, monkeypatch, route, body, field):
    monkeypatch.setattr(tokens, "MAX_TEXT_BYTES", 100)
    response = server.http.post(route, json=body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{field}: ")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
def test_the_kernel_drops_a_peer_that_reads_nothing():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        drop_stalled_peers(listener, 1)
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as ours:
            ours.settimeout(PATIENCE)
            with pytest.raises(TimeoutError, match="Errno"):
                ours.sendall(bytes(2**26))


def test_a_text_of_too_many_tokens_is_refused_before_it_is_encoded_whole(server, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_TEXT_TOKENS", 1000)
    assert server.post("/tokenize", prompt=["x" * 1000] * 3)["count"] == [1000] * 3
    response = server.http.post("/tokenize", json={"prompt": "x" * 10**5})
    assert response.json()["message"] == "prompt: may have 1000 tokens in one text"
