"""A bad request gets a 4xx that names its field, and nothing of it reaches the core."""

import json
from math import inf, nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redline.api.bodies import MAX_BODY_BYTES
from tests.api.scripted import ScriptedServer

NATIVE, TEXT, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
GOOD = {
    NATIVE: {"text": "hi"},
    TEXT: {"prompt": "hi"},
    CHAT: {"messages": [{"role": "user", "content": "hi"}]},
}
BAD_PARAMETERS = {
    "temperature": [-1, nan, inf, "hot", True, 10**400],
    "top_p": [1.5, -0.1, nan],
    "top_k": [-2, 1.5, 10**30],
    "min_p": [2],
    "repetition_penalty": [0],
    "frequency_penalty": [3],
    "presence_penalty": [-inf],
    "max_tokens": [-1, 10**400, 4096, "5"],
    "min_tokens": [-1, 4096, 10**9],
    "seed": [2**64, 0.5],
    "n": [0, 129],
    "stop": [5, [5], ["x"] * 65, "x" * 1025],
    "stop_token_ids": [5, [384], [-1], list(range(300))],
    "logit_bias": [[], {"x": 1}, {"384": 1}, {"1": nan}, {"9" * 5000: 1}],
    "ignore_eos": ["yes"],
    "json_schema": ["{", "[]", {"type": "strin"}, {"$ref": "other.json"}, "[" * 100_000],
    "regex": ["(a", 5],
    "ebnf": ["root ::= a", "root ::= ("],
    "structural_tag": ["[]"],
    "stop_regex": ["a+", ["a+"]],
}


def said(content, role="user", **more):
    return {"messages": [{"role": role, "content": content, **more}]}


BAD_BODIES = [
    (NATIVE, {"text": None}, "text"),
    (NATIVE, {"input_ids": [1]}, "text"),
    (NATIVE, {"text": ""}, "text"),
    (NATIVE, {"text": []}, "text"),
    (NATIVE, {"text": "x" * 4097}, "text"),
    (NATIVE, {"text": "x" * 100_000}, "text"),
    (NATIVE, {"text": "x" * 4096}, "text"),
    (NATIVE, {"text": ["fine", 5]}, "text[1]"),
    (NATIVE, {"text": ["x"] * 4097}, "text"),
    (NATIVE, {"text": ["x"] * 33, "sampling_params": {"n": 128}}, "n"),
    (NATIVE, {"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
    (NATIVE, {"text": ["a", "b"], "sampling_params": [{}, {"n": 0}]}, "sampling_params[1].n"),
    (NATIVE, {"text": None, "input_ids": []}, "input_ids"),
    (NATIVE, {"text": None, "input_ids": [[1], []]}, "input_ids[1]"),
    (NATIVE, {"text": None, "input_ids": [1, 384]}, "input_ids[1]"),
    (NATIVE, {"text": None, "input_ids": [[1], [2, True]]}, "input_ids[1][1]"),
    (NATIVE, {"return_logprob": True, "top_logprobs_num": 65}, "top_logprobs_num"),
    (NATIVE, {"return_logprob": True, "logprob_start_len": 3}, "logprob_start_len"),
    (NATIVE, {"return_logprob": True, "token_ids_logprob": [-1]}, "token_ids_logprob[0]"),
    (NATIVE, {"rid": "r" * 257}, "rid"),
    (NATIVE, {"lora_path": "adapter"}, "lora_path"),
    (NATIVE, {"image_data": ["cat.png"]}, "image_data"),
    (TEXT, {"prompt": None}, "prompt"),
    (TEXT, {"prompt": ["fine", [2**40]]}, "prompt[1][0]"),
    (TEXT, {"logprobs": 65}, "logprobs"),
    (TEXT, {"best_of": 2}, "best_of"),
    (TEXT, {"suffix": "end"}, "suffix"),
    (TEXT, {"model": "tiny:adapter"}, "model"),
    (TEXT, {"stream_options": 1}, "stream_options"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["hi"]}, "messages[0]"),
    (CHAT, said("hi", "robot"), "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "text": "hi"}]}, "messages[0].content"),
    (CHAT, said("x" * 5000), "messages"),
    (CHAT, said([{"type": "image_url"}]), "messages[0].content[0]"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function.name"),
    (CHAT, {"tools": [{"function": {"name": "f"}}]}, "tools"),  # this template has none
    (NATIVE, {"regex": "a"}, "regex"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"top_logprobs": 65}, "top_logprobs"),
    (CHAT, {"chat_template_kwargs": []}, "chat_template_kwargs"),
]


@pytest.fixture(scope="module")
def server(tiny_model):
    server = ScriptedServer(tiny_model("llama"), served_model_name="tiny")
    server.play("a")
    yield server
    server.close()


def refused_field(server, route, content, status=400):
    before = server.submits.qsize()
    response = server.http.post(route, content=content)
    assert response.status_code == status, response.text
    server.settle()
    assert server.submits.qsize() == before
    error = response.json()["error"]
    assert error["message"].startswith(error["param"])
    assert len(error["message"]) < 300
    return error["param"]


@pytest.mark.parametrize("name", BAD_PARAMETERS)
def test_a_bad_parameter_is_named_on_every_route(server, name):
    for value in BAD_PARAMETERS[name]:
        for route in (TEXT, CHAT):
            body = json.dumps(GOOD[route] | {name: value, "stream": True})
            assert refused_field(server, route, body).startswith(name)
        body = json.dumps(GOOD[NATIVE] | {"sampling_params": {name: value}})
        assert refused_field(server, NATIVE, body).startswith(f"sampling_params.{name}")


@pytest.mark.parametrize(
    ("route", "change", "field"), BAD_BODIES, ids=[field for _, _, field in BAD_BODIES]
)
def test_a_bad_field_is_named(server, route, change, field):
    assert refused_field(server, route, json.dumps(GOOD[route] | change)) == field


@pytest.mark.parametrize("route", [*GOOD, "/abort_request"])
def test_a_body_that_is_no_json_object_is_refused(server, route):
    huge_number = b'{"n": %s}' % (b"9" * 5000)
    for content in (b"", b"{", b"[]", b"null", b'{"a": "\xff"}', b"[" * 100_000, huge_number):
        assert refused_field(server, route, content) == "body"


def test_a_body_past_the_limit_is_refused(server):
    assert refused_field(server, NATIVE, b" " * (MAX_BODY_BYTES + 1), 413) == "body"


def test_choices_cannot_multiply_a_small_body_into_a_huge_one(start):
    server = start(json_model_override_args='{"max_position_embeddings": 16384}')
    body = json.dumps({"prompt": [[1] * 8200] * 32, "n": 128})
    assert refused_field(server, TEXT, body) == "n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_on_windows_is_read(server, encoding):
    response = server.http.post(NATIVE, content='{"text": "é"}\r\n'.encode(encoding))
    assert response.json()["meta_info"]["prompt_tokens"] == 2


NAMES = st.sampled_from(
    [
        *BAD_PARAMETERS,
        *{name: None for _, change, _ in BAD_BODIES for name in change},
        *("echo", "stream", "role", "content", "type", "tool_calls", "function", "name"),
        *("continue_final_message", "return_text_in_logprobs", "include_usage"),
    ]
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.integers()
    | st.floats()
    | st.sampled_from(["user", "text", "\ud800", "", "1"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(change=st.dictionaries(NAMES, VALUES, max_size=2))
def test_no_body_gets_a_server_error(server, change):
    for route, good in GOOD.items():
        response = server.http.post(route, content=json.dumps(good | change))
        assert response.status_code in (200, 400), response.text
