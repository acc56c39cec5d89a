"""All that requests hold counts against one total, and what they share counts once."""

import contextlib
import json

import pytest

from redline.api.limits import admission, footprint
from tests.api.limits.test_overload import STREAM, answer, assert_busy, until
from tests.api.test_streams import open_request, read_events

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"tool_{at}",
            "strict": True,
            "parameters": {"properties": {"a": {"type": "string", "description": "words " * 200}}},
        },
    }
    for at in range(40)
]


def held_by(server, route, body, stack):
    before = server.admission.held_bytes
    stack.enter_context(open_request(server, route, body))
    submit = server.submitted()
    return submit, server.admission.held_bytes - before


def test_equal_tools_and_grammars_are_held_once(start, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{# <arg_key> #}{{ messages[0].content }}")
    server = start(chat_template=template)
    body = {"messages": [{"role": "user", "content": "hi"}], "tools": TOOLS}
    with contextlib.ExitStack() as stack:
        (first, alone), (second, more) = (
            held_by(server, "/v1/chat/completions", body, stack) for _ in range(2)
        )
        assert first.sampling.grammar is second.sampling.grammar  # it crossed the socket once
        assert alone > len(json.dumps(TOOLS)) + more and more < 40_000
    until(lambda: server.admission.held_bytes == 0)


def test_the_choices_of_a_prompt_share_it_in_the_core(server):
    params = {"n": 3, "logit_bias": {"5": 1}, "regex": "a+"}
    with open_request(server, "/generate", {"text": ["first", "other"], "sampling_params": params}):
        submits = [server.submitted() for _ in range(6)]
    assert len({id(submit.prompt) for submit in submits}) == 2
    assert len({id(submit.sampling.logit_bias) for submit in submits}) == 1
    assert {submit.sampling.logit_bias for submit in submits} == {((5, 1.0),)}
    assert len({submit.sampling.seed for submit in submits}) == 6


@pytest.mark.parametrize(
    "heavy",
    [
        {"text": "x" * 4000, "sampling_params": {"max_tokens": 1}},
        {"sampling_params": {"n": 8}},
        {"sampling_params": {"stop": [f"{at:1000}" for at in range(40)]}},
        {"sampling_params": {"logit_bias": dict.fromkeys(map(str, range(200)), 1)}},
        {"sampling_params": {"guided_choice": [f"{at:100}" for at in range(100)]}},
        {"text": "x" * 99, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 64},
    ],
    ids=["prompt", "choices", "stops", "biases", "grammar", "scores"],
)
def test_each_kind_of_memory_fills_the_same_total(server, monkeypatch, heavy):
    with contextlib.ExitStack() as stack:
        _, light = held_by(server, "/generate", STREAM, stack)
        monkeypatch.setattr(admission, "MAX_ADMITTED_BYTES", 10**6)
        _, added = held_by(server, "/generate", STREAM | heavy, stack)
        assert added > light + 30_000
        monkeypatch.setattr(admission, "MAX_ADMITTED_BYTES", 3 * light)
        assert_busy(server, "too much memory")
    until(lambda: server.admission.held_bytes == 0)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": ["a"] * 32, "logprobs": 64}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "top_logprobs": 64},
        ),
    ],
)
def test_more_logprobs_than_a_request_may_hold_are_refused(server, monkeypatch, route, body):
    monkeypatch.setattr(footprint, "MAX_SCORES", 2**24)
    response = server.http.post(route, json=body | {"n": 128, "max_tokens": 4000})
    assert (response.status_code, response.json()["param"]) == (400, "logprobs")
    server.play("a")  # a limit that the request left open is no demand
    assert server.http.post(route, json=body | {"n": 2}).status_code == 200


def test_a_request_that_could_never_be_held_gets_a_400(server, monkeypatch):
    monkeypatch.setattr(footprint, "MAX_CALL_BYTES", 2**20)
    response = server.http.post("/generate", json={"text": ["a"] * 500})
    assert response.status_code == 400 and "several requests" in response.text


def test_when_outputs_outgrow_the_total_the_largest_call_ends_and_the_others_go_on(
    server, monkeypatch
):
    with (
        open_request(server, "/generate", STREAM) as small,
        contextlib.ExitStack() as stack,
    ):
        modest = server.submitted()
        large = stack.enter_context(open_request(server, "/generate", {"text": ["a", "b"]}))
        done, growing = server.submitted(), server.submitted()
        monkeypatch.setattr(admission, "MAX_HELD_BYTES", server.admission.held_bytes + 25_000)
        server.send(done, [5] * 60, "length")
        server.send(modest, server.ids("a"))
        server.send(growing, [5] * 60)
        status, reply = answer(large)
        assert status == 500 and "no memory left" in reply["message"]
        assert server.aborted() == growing.request
        server.send(modest, server.ids("b"), "length")
        assert read_events(small)[-1]["text"] == "ab"
    until(lambda: server.admission.held_bytes == 0)
