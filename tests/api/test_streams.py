"""Streams under disconnects, aborts, slow readers and a dying core."""

import http.client
import json
import socket
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

from redline.engine.frontend.openai.chat import ChatCall
from redline.spec.messages import Failed, Finished, StepOutputs
from tests.api.scripted import PATIENCE, event, events

BODIES = {
    "/generate": {"text": "hi"},
    "/v1/completions": {"prompt": "hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}]},
}


def open_request(server, route, body, version="1.1"):
    connection = socket.socket()
    connection.settimeout(PATIENCE)
    connection.connect(server.address)
    data = json.dumps(body)
    head = f"POST {route} HTTP/{version}\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall((head + data).encode())
    return connection


def read_events(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    *lines, done = filter(None, response.read().decode().split("\n"))
    assert done == "data: [DONE]"
    return [*map(event, lines)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_a_client_that_disconnects_frees_all_its_sequences(server, route, stream):
    body = BODIES[route] | {"stream": stream, "n": 2, "sampling_params": {"n": 2}}
    with open_request(server, route, body):
        submits = [server.submitted(), server.submitted()]
        server.send(submits[0], server.ids("a"))
    assert [server.aborted(), server.aborted()] == [submit.request for submit in submits]
    server.send(submits[0], server.ids("late"), "length")
    server.settle()
    assert server.http.get("/health").status_code == 200


def test_each_step_is_streamed_before_the_next_is_made(server):
    with server.http.stream("POST", "/generate", json={"text": "hi", "stream": True}) as response:
        submit, lines = server.submitted(), filter(None, response.iter_lines())
        for so_far in ("a", "ab", "abc"):
            server.send(submit, server.ids(so_far[-1]))
            assert event(next(lines))["text"] == so_far


def test_a_slow_reader_gets_fewer_events_and_loses_nothing(server):
    steps = 3000  # their cumulative events would take about 90 MB
    body = {"text": "hi", "stream": True, "return_logprob": True}
    with open_request(server, "/generate", body) as connection:
        submit = server.submitted()
        for step in range(steps):
            server.send(submit, server.ids("a"), "length" if step == steps - 1 else None)
            if step % 10 == 0:  # so that only the reader is behind
                server.settle()
        server.settle()
        received = read_events(connection)
    assert len(received) < steps / 2
    assert received[-1]["text"] == "a" * steps
    assert sum(bool(chunk["meta_info"]["finish_reason"]) for chunk in received) == 1


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_chunks_of_text_alone_equal_those_that_are_built_in_full(server, route):
    server.play("a", '"\\\n', "\0", "é%b", "z")
    body = BODIES[route] | {"stream": True, "model": "\0", "rid": "\0", "n": 2}
    plain = server.post(route, **body)
    full = server.post(route, **body, stream_options={"continuous_usage_stats": True})
    assert len(plain) >= 10
    assert plain == [chunk | {"usage": None, "created": plain[0]["created"]} for chunk in full]


def steps_of(submit, tokens):
    request = array("q", [submit.request]).tobytes()
    return [
        StepOutputs(requests=request, tokens=array("i", [token]).tobytes(), logprobs=bytes(4))
        for token in tokens
    ]


@pytest.mark.parametrize("stop", [None, "99 "])
def test_steps_that_pile_up_are_sent_together_and_lose_nothing(server, stop):
    text = "".join(f"é{number} " for number in range(120))
    body = {"prompt": "hi", "max_tokens": 1000, "stop": stop, "stream": True}
    with open_request(server, "/v1/completions", body) as connection:
        submit = server.submitted()
        steps = steps_of(submit, server.ids(text))
        server.tell(*steps, StepOutputs(finished=[Finished(submit.request, "length")]))
        choices = [chunk["choices"][0] for chunk in read_events(connection)]
    assert len(choices) < len(steps) / 10
    assert "".join(choice["text"] for choice in choices) == text.partition(stop or "\0")[0]
    assert choices[-1]["finish_reason"] == ("stop" if stop else "length")
    server.play("a")
    assert server.post("/generate", text="hi")["text"] == "a"


def test_an_http_1_0_proxy_gets_a_stream_without_chunks(server):
    server.play("a", "b")
    with open_request(server, "/generate", {"text": "hi", "stream": True}, "1.0") as connection:
        assert [chunk["text"] for chunk in read_events(connection)] == ["a", "ab"]


def test_abort_request_ends_those_whose_rid_starts_so(server):
    body = {"text": ["hi", "hi"], "rid": ["job-1", "other"], "stream": True}
    with server.http.stream("POST", "/generate", json=body) as response:
        first, second = server.submitted(), server.submitted()
        assert server.http.post("/abort_request", json={"rid": "job"}).status_code == 200
        assert server.aborted() == first.request
        server.send(second, server.ids("b"), "length")
        ends = {e["meta_info"]["id"]: e["meta_info"]["finish_reason"] for e in events(response)}
    assert (ends["job-1"]["type"], ends["other"]["type"]) == ("abort", "length")


def test_abort_all_answers_a_waiting_client_with_what_there_is(server):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.post, "/v1/completions", prompt="hi")
        server.send(server.submitted(), server.ids("so far"))
        server.settle()
        server.http.post("/abort_request", json={"abort_all": True})
        [choice] = reply.result()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("so far", "abort")


@pytest.mark.parametrize("last_words", [None, "device lost"])
def test_a_dead_core_ends_every_request_with_an_error(server, last_words):
    streams = [open_request(server, r, body | {"stream": True}) for r, body in BODIES.items()]
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(server.http.post, "/generate", json={"text": "hi"})
        for submit in [server.submitted() for _ in range(4)]:
            server.send(submit, server.ids("a"))
        if last_words:
            server.tell(Failed(last_words))
        else:
            server.die()
        assert whole.result().status_code == 503
    for connection in streams:
        with connection:
            assert (last_words or "stopped") in read_events(connection)[-1]["error"]["message"]
    assert server.http.get("/health").status_code == 503


def test_one_failed_sequence_fails_its_call_and_no_other(server):
    with open_request(server, "/generate", {"text": ["a", "b"], "stream": True}) as connection:
        failing, sibling = server.submitted(), server.submitted()
        server.send(failing, [], "error")
        assert [chunk["error"]["message"] for chunk in read_events(connection)] == ["why"]
    assert server.aborted() == sibling.request
    server.play("a", ending="error")
    assert server.http.post("/generate", json={"text": "hi"}).status_code == 500
    server.play("a")
    assert server.post("/generate", text="hi")["text"] == "a"


def test_a_fault_in_formatting_ends_only_its_own_stream(server, monkeypatch):
    monkeypatch.setattr(ChatCall, "events", lambda call, generation: [object()])
    server.play("a", "b")
    [chunk] = server.post("/v1/chat/completions", stream=True, **BODIES["/v1/chat/completions"])
    assert chunk["error"]["code"] == 500
    assert server.post("/generate", text="hi")["text"] == "ab"


def test_stream_interval_groups_tokens_after_the_first(start):
    server = start(stream_interval=3, incremental_streaming_output=True)
    server.play(*"abcdefgh")
    chunks = server.post("/generate", text="hi", stream=True)
    assert [chunk["text"] for chunk in chunks] == ["a", "bcd", "efg", "h"]
    assert chunks[1]["output_ids"] == server.ids("bcd")
    assert [chunk["meta_info"]["completion_tokens"] for chunk in chunks] == [1, 4, 7, 8]
