"""Every reply and event validates against the types of OpenAI's and Anthropic's own clients."""

import json

import pytest
from anthropic import types as claude
from anthropic.types import beta
from openai import types as gpt
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import TypeAdapter

from redline.api import event_stream
from redline.spec.messages import Started
from tests.api.agents.test_agents import CHAT, EOS, HI, MESSAGES, REPLY, TEMPLATE, TOOLS, say
from tests.api.scripted import ScriptedServer, event
from tests.text.replies import OFFERED

TEXT, NATIVE, RESPONSES = "/v1/completions", "/generate", "/v1/responses"
ENDINGS = [
    (REPLY, "stop", {}),
    (REPLY[:-30], "length", {}),
    ("", "stop", {}),
    ("Hm.</think>é🙂 END more", "stop", {"stop": ["END"]}),
]
BODIES = {
    CHAT: {"messages": HI},
    TEXT: {"prompt": "Hi"},
    NATIVE: {"text": "Hi"},
    MESSAGES: {"messages": HI},
    RESPONSES: {"input": "Hi"},
}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("types") / "template.jinja"
    template.write_text(TEMPLATE)
    server = ScriptedServer(tiny_model("llama"), chat_template=template, enable_cache_report=True)
    yield server
    server.close()


def check(kind, document):
    TypeAdapter(kind).validate_json(json.dumps(document), strict=True)


def named_events(lines):
    """Yields each event, whose name must be its type."""
    lines = filter(None, lines)
    for name in lines:
        data = event(next(lines))
        assert name == f"event: {data['type']}"
        yield data


@pytest.mark.parametrize(("text", "ending", "more"), ENDINGS)
@pytest.mark.parametrize("scored", [False, True])
def test_chat_has_openais_types_and_sglangs_keys(server, text, ending, more, scored):
    say(server, text, 7, ending)
    body = {"messages": HI, "tools": OFFERED, **more}
    body |= {"top_logprobs": 2, "n": 2, "return_token_ids": True} if scored else {}
    reply = server.post(CHAT, **body)
    check(ChatCompletion, reply)
    assert reply["metadata"] == {"weight_version": "default"}
    assert bool(reply["choices"][0]["logprobs"]) == scored
    usage = {"include_usage": True, "continuous_usage_stats": scored}
    for chunk in server.post(CHAT, **body, stream=True, stream_options=usage):
        check(ChatCompletionChunk, chunk)
        for choice in chunk["choices"]:
            assert "matched_stop" in choice and "reasoning_content" in choice["delta"]


def test_a_model_that_does_not_reason_streams_null_reasoning(start):
    server = start()
    server.play("a", "b", "c")
    chunks = map(ChatCompletionChunk.model_validate, server.post(CHAT, messages=HI, stream=True))
    assert [chunk.choices[0].delta.reasoning_content for chunk in chunks] == [None] * 5


@pytest.mark.parametrize(("text", "ending", "more"), ENDINGS)
@pytest.mark.parametrize("logprobs", [None, 2])
def test_completions_have_openais_types(server, text, ending, more, logprobs):
    say(server, text, 7, ending)
    body = {"prompt": ["Hi", "Ho"], "logprobs": logprobs, **more}
    check(gpt.Completion, server.post(TEXT, **body))
    for chunk in server.post(TEXT, **body, stream=True, stream_options={"include_usage": True}):
        # The client has no type for a chunk, and its reply's type has no null for "not finished".
        for choice in chunk["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "length"
        check(gpt.Completion, chunk)


@pytest.mark.parametrize(("text", "ending", "more"), ENDINGS)
def test_messages_have_anthropics_types(server, text, ending, more):
    say(server, text, 7, ending)
    body = {"messages": HI, "tools": TOOLS, "stop_sequences": more.get("stop")}
    reply = server.post(MESSAGES, **body)
    check(claude.Message, reply)
    check(beta.BetaMessage, reply)
    check(claude.MessageTokensCount, server.post(f"{MESSAGES}/count_tokens", **body))
    with server.http.stream("POST", MESSAGES, json=body | {"stream": True}) as response:
        events = [*named_events(response.iter_lines())]
    for each in events:
        check(claude.RawMessageStreamEvent, each)
        check(beta.BetaRawMessageStreamEvent, each)
    signed = [block["signature"] for block in reply["content"] if block["type"] == "thinking"]
    deltas = [each["delta"] for each in events if each["type"] == "content_block_delta"]
    assert signed == [delta["signature"] for delta in deltas if "signature" in delta]
    assert all(signed) and len(signed) == bool(text)


def test_errors_and_the_model_list_have_the_clients_types(server):
    check(gpt.Model, server.http.get("/v1/models").json()["data"][0])
    long = {"messages": [{"role": "user", "content": "x" * 5000}]}
    check(gpt.ErrorObject, server.http.post(CHAT, json=long).json()["error"])
    for refusal in server.http.post(MESSAGES, json=long), server.http.get(f"{MESSAGES}/batches"):
        check(claude.ErrorResponse, refusal.json())
    say(server, "a", ending="error")
    with server.http.stream("POST", MESSAGES, json={"messages": HI, "stream": True}) as response:
        check(claude.ErrorResponse, [*named_events(response.iter_lines())][-1])


@pytest.fixture
def waiting(server, monkeypatch):
    """Opens a stream whose request waits until the test answers it."""
    monkeypatch.setattr(event_stream, "OPENING_SECONDS", 0.01)
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.01)
    say(server, "")
    server.steps = None
    return lambda route: server.http.stream("POST", route, json=BODIES[route] | {"stream": True})


def test_anthropics_stream_opens_and_pings_while_it_waits_or_pauses(server, waiting):
    with waiting(MESSAGES) as response:
        events, submit = named_events(response.iter_lines()), server.submitted()
        start, *pings = (next(events) for _ in range(3))
        check(claude.RawMessageStartEvent, start)
        assert pings == [{"type": "ping"}] * 2
        server.send(submit, server.ids("Hm"), started=[Started(submit.request, 7, 0.0)])
        while next(events)["type"] != "content_block_delta":
            pass
        assert next(events) == {"type": "ping"}
        server.send(submit, [EOS], "stop")
        *others, ending, last = (each for each in events if each["type"] != "ping")
    assert "message_start" not in [each["type"] for each in others]
    usage, waited = ending["usage"], start["message"]["usage"]["input_tokens"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (waited - 7, 7)
    assert last == {"type": "message_stop"}


def test_a_response_opens_and_reports_progress_while_it_waits(server, waiting):
    with waiting(RESPONSES) as response:
        events = named_events(response.iter_lines())
        first = [next(events) for _ in range(4)]
    assert [each["type"] for each in first] == ["response.created", *["response.in_progress"] * 3]
    assert [each["sequence_number"] for each in first] == [0, 1, 2, 3]


@pytest.mark.parametrize("route", [CHAT, TEXT, NATIVE])
def test_other_streams_wait_with_empty_lines_which_no_benchmark_counts(server, waiting, route):
    with waiting(route) as response:
        lines = response.iter_lines()
        assert [next(lines) for _ in range(3)] == [""] * 3
        server.send(server.submitted(), server.ids("a"), "length")
        *chunks, done = filter(None, lines)
    assert [*map(event, chunks)] and done == "data: [DONE]"
