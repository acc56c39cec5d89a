"""Each field that a client can send works, is refused, or cannot change an answer."""

import json
import random
import typing

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_count_tokens_params as beta_counts
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from typing_extensions import get_type_hints, is_typeddict

from redline.engine.frontend.field_table import (
    HARMLESS,
    REFUSED,
    SERVER_TOOL_FIELDS,
    WORKS,
    WORKS_NESTED,
)
from tests.api.agents.test_agents import mutated
from tests.api.prompts import HI
from tests.api.scripted import ScriptedServer, logprob_of

CHAT, TEXT, MESSAGES, NATIVE = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/generate",
)
GOOD = {CHAT: {"messages": HI}, TEXT: {"prompt": "Hi"}, MESSAGES: {"messages": HI}}
GOOD |= {NATIVE: {"text": "Hi"}}
TEMPLATE = """{# <arg_key> #}{{ documents }} {{ verbosity }}
{% for m in messages %}{{ m.content }}{% endfor %}{{ '<think>' if add_generation_prompt }}"""
# The objects that come in several types. Each of these makes a request that holds one.
HOLDERS = {
    "tool_choice": lambda typed: {"tools": [{"function": {"name": "f"}}], "tool_choice": typed},
    "edits": lambda typed: {"context_management": {"edits": [typed]}},
}
# `tests/api/test_histories.py` sends every type of these, and none is refused.
NEVER_REFUSED = ("content", "source", "tool_calls", "tools")
# `functions` is refused unless `function_call` is "none", which leaves it unused.
UNUSED = ("functions", *SERVER_TOOL_FIELDS)
# The types whose fields are in the table.
SERVED = {"text", "refusal", "thinking", "redacted_thinking", "tool_use", "tool_result"}
SERVED |= {"tool_reference", "search_result", "document", "content", "function", "allowed_tools"}
SERVED |= {"auto", "any", "tool", "none", "clear_thinking_20251015"}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("fields") / "template.jinja"
    template.write_text(TEMPLATE)
    server = ScriptedServer(tiny_model("llama"), chat_template=template)
    server.play("ab", "</think>c")
    yield server
    server.close()


def submitted(server, route, **body):
    while not server.submits.empty():
        server.submits.get()
    server.post(route, **GOOD[route] | body)
    return server.submitted()


def refusal(server, route, **body):
    response = server.http.post(route, json=GOOD[route] | body)
    assert response.status_code == 400, (route, body)
    return response.json()["error"]["message"]


def objects_in(annotation):
    if is_typeddict(annotation):
        return [annotation]
    return [each for inner in typing.get_args(annotation) for each in objects_in(inner)]


@pytest.mark.parametrize(
    ("route", "name", "request_type"),
    [
        (CHAT, "chat", chat.CompletionCreateParamsStreaming),
        (TEXT, "completions", completions.CompletionCreateParamsStreaming),
        (MESSAGES, "messages", messages.MessageCreateParamsStreaming),
        (MESSAGES, "messages", beta_messages.MessageCreateParamsStreaming),
        (MESSAGES, "messages", beta_counts.MessageCountTokensParams),
    ],
)
def test_every_field_of_the_installed_clients_is_in_the_table(server, route, name, request_type):
    unknown, waiting, seen = set(), [("", request_type)], set()
    while waiting:
        outer, kind = waiting.pop()
        hints = get_type_hints(kind)
        types = [each for each in typing.get_args(hints.get("type")) if isinstance(each, str)]
        if outer in (*HOLDERS, *NEVER_REFUSED) and types and types[0] not in SERVED:
            if outer in HOLDERS:
                refusal(server, route, **HOLDERS[outer]({"type": types[0]}))
            continue
        for field, annotation in hints.items():
            path = f"{outer}.{field}".lstrip(".")
            if path not in WORKS[name] | WORKS_NESTED | REFUSED.keys() | HARMLESS.keys():
                unknown.add(path)
            elif (
                path in WORKS[name] | WORKS_NESTED and path not in UNUSED
            ) or path == "stream_options":
                found = {(field, each) for each in objects_in(annotation)} - seen
                seen |= found
                waiting += found
    assert not unknown and seen


def test_each_refused_field_is_refused_on_every_route_unless_it_asks_for_nothing(server):
    for name in REFUSED:
        outer, _, inner = name.rpartition(".")
        for route in [CHAT] if outer else GOOD:
            body = {outer: {inner: 2}} if outer else {name: 2}
            body = {"messages": [HI[0] | {inner: 2}]} if outer == "messages" else body
            assert inner in refusal(server, route, **body)
    neutral = {name: value or 0 for name, (_, value) in REFUSED.items() if "." not in name}
    for route in GOOD:
        server.post(route, **GOOD[route], **neutral)


def test_harmless_fields_change_nothing_that_the_core_sees(server):
    harmless = {name: "x" for name in HARMLESS if "." not in name}
    harmless |= {"stream_options": {}, "custom_params": {"a": 1}}
    for route in GOOD:
        seed = {"sampling_params": {"seed": 1}} if route == NATIVE else {"seed": 1}
        plain, other = (submitted(server, route, **seed, **more) for more in ({}, harmless))
        assert (plain.prompt, plain.sampling) == (other.prompt, other.sampling)


@pytest.mark.parametrize(
    ("route", "body", "complaint"),
    [
        (CHAT, {"priority": "high"}, "priority: must be an integer"),
        (NATIVE, {"temperature": 0.5}, "temperature: belongs in sampling_params"),
        (NATIVE, {"temperature": 0}, "temperature: belongs in sampling_params"),
        (NATIVE, {"sampling_params": {"temprature": 0}}, "temprature: is not a known"),
        (NATIVE, {"sampling_params": {"cache_salt": "a"}}, "cache_salt: has no meaning here"),
        (CHAT, {"top_k": 1, "sampling_params": {"top_k": 2}}, "sampling_params: has no meaning"),
        (CHAT, {"system": "Be brief."}, "it belongs in /v1/messages"),
        (CHAT, {"input_ids": [1]}, "input_ids: has no meaning here"),
        (TEXT, {"reasoning_effort": 0}, "it belongs in /v1/chat/completions"),
        (MESSAGES, {"n": 2}, "n: has no meaning here"),
        (CHAT, {"prompt_logprobs": 0, "stream": True}, "cannot be streamed"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["b"]}}, "together with regex"),
    ],
)
def test_a_field_that_would_do_nothing_on_its_route_is_refused(server, route, body, complaint):
    assert complaint in refusal(server, route, **body)


def test_a_parameter_may_stand_both_at_the_top_and_in_sampling_params(server):
    for route in GOOD:
        assert submitted(server, route, top_k=2, sampling_params={"top_k": 2}).sampling.top_k == 2


def test_what_routers_and_coding_agents_send_by_default_is_served(server):
    flags = "return_text_in_logprobs return_hidden_states background no_logs return_bytes"
    server.post(
        NATIVE, text="Hi", model="m", log_metrics=True, **dict.fromkeys(flags.split(), False)
    )
    flags = "logprobs no_stop_trim ignore_eos continue_final_message return_hidden_states"
    routed = dict.fromkeys(flags.split(), False) | {"separate_reasoning": True, "priority": 0}
    agent = {"thinking": {"type": "enabled", "clear_thinking": False}, "usage": {"include": True}}
    agent |= {"store": False, "prompt_cache_key": "s", "modalities": ["text"], "top_k": 40}
    server.post(CHAT, messages=HI, **routed, **agent)
    server.post(TEXT, prompt="Hi", best_of=1, echo=False, max_completion_tokens=5)
    server.post(
        MESSAGES,
        messages=HI,
        max_tokens=32000,
        metadata={"user_id": "u"},
        thinking={"type": "adaptive", "display": "omitted"},
        output_config={"effort": "xhigh"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )


@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_token_ids_are_returned_whole_and_streamed(server, route):
    output = server.ids("ab") + server.ids("</think>c")
    prompt = memoryview(submitted(server, route).prompt).cast("i").tolist()
    [choice] = server.post(route, **GOOD[route], return_token_ids=True)["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (prompt, output)
    chunks = server.post(route, **GOOD[route], return_token_ids=True, stream=True)
    assert [t for chunk in chunks for t in chunk["choices"][0].get("token_ids", [])] == output
    assert (chunks[0] if route == CHAT else chunks[0]["choices"][0])["prompt_token_ids"] == prompt


@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_prompt_logprobs_have_vllms_form(server, route):
    reply = server.post(route, **GOOD[route], prompt_logprobs=2, return_token_ids=True)
    [choice] = reply["choices"]
    first, *scored = (reply if route == CHAT else choice)["prompt_logprobs"]
    assert first is None and choice["logprobs"] is None
    for token, row in zip(choice["prompt_token_ids"][1:], scored, strict=True):
        assert row[str(token)]["logprob"] == logprob_of(token)
        assert (row["0"]["rank"], row["1"]["rank"], len(row)) == (1, 2, 3)


def test_chat_echoes_hides_reasoning_and_names_tokens_by_id(server):
    def message(**body):
        whole = server.post(CHAT, **GOOD[CHAT] | body)["choices"][0]["message"]
        deltas = [
            c["choices"][0]["delta"] for c in server.post(CHAT, **GOOD[CHAT] | body, stream=True)
        ]
        for key in "content", "reasoning_content":
            assert "".join(delta.get(key) or "" for delta in deltas) == (whole[key] or "")
        return whole["reasoning_content"], whole["content"]

    assert message() == ("ab", "c")
    assert message(include_reasoning=False) == message(reasoning={"exclude": True}) == (None, "c")
    begun = [*HI, {"role": "assistant", "content": "So"}]
    assert message(messages=begun, continue_final_message=True, echo=True)[1] == "Soab</think>c"
    reply = server.post(CHAT, messages=HI, logprobs=True, return_tokens_as_token_ids=True)
    assert (
        reply["choices"][0]["logprobs"]["content"][0]["token"] == f"token_id:{server.ids('a')[0]}"
    )


def test_documents_and_verbosity_need_a_template_that_reads_them(server, tiny_model):
    given = {"documents": [{"text": "Sky"}], "verbosity": "low"}
    ids = memoryview(submitted(server, CHAT, **given).prompt).cast("i").tolist()
    assert server.processor.tokenizer.decode(ids).startswith("[{'text': 'Sky'}] low")
    plain = ScriptedServer(tiny_model("llama"))
    try:
        for name, value in given.items():
            assert "template does not read it" in refusal(plain, CHAT, **{name: value})
    finally:
        plain.close()


def test_add_special_tokens_is_the_tokenizers_switch(server, monkeypatch):
    def encode(text, *, add_special_tokens=True):
        return [7] * add_special_tokens + [8]

    monkeypatch.setattr(server.processor.tokenizer, "encode", encode)
    for route, default in (CHAT, False), (TEXT, True):
        assert len(submitted(server, route).prompt) == 4 * (1 + default)
        assert len(submitted(server, route, add_special_tokens=not default).prompt) == 4 * (
            2 - default
        )


@pytest.mark.parametrize(
    ("key", "older", "value"),
    [
        ("json", "json_schema", {"const": 1}),
        ("regex", "regex", "a+"),
        ("choice", "guided_choice", ["a", "b"]),
        ("grammar", "ebnf", 'root ::= "a"'),
    ],
)
def test_structured_outputs_give_the_grammar_of_the_older_spelling(server, key, older, value):
    new, old = (
        submitted(server, TEXT, **b) for b in ({"structured_outputs": {key: value}}, {older: value})
    )
    assert new.sampling.grammar == old.sampling.grammar != ""


def test_tokenize_names_its_tokens_on_request(server):
    reply = server.post("/tokenize", prompt="a<|im_end|>", return_token_strs=True)
    assert reply["token_strs"] == ["a", "<|im_end|>"]


def test_no_value_in_any_working_field_gets_a_server_error(server):
    rng = random.Random(0)
    junk = [True, -1, 0.5, 1e400, "", "\ud800", [], [[]], [None], {}, {"\ud800": 1}, {"type": []}]
    thought = {"type": "thinking", "thinking": "a"}
    reply = {"role": "assistant", "content": [thought], "reasoning_details": [{"text": "a"}]}
    reply |= {"function_call": {"name": "f", "arguments": "{}"}, "refusal": "a", "prefix": True}
    system = {"role": "system", "content": "a", "output_config": {"effort": "low"}}
    examples = {
        "messages": [*HI, system | {"tools": [{"function": {"name": "f"}}]}, reply],
        "thinking": {"type": "enabled", "budget_tokens": 5, "clear_thinking": True},
        "reasoning": {"effort": "low", "exclude": True, "max_tokens": 5},
        "chat_template_kwargs": {"thinking": True, "reasoning_effort": "low"},
        "context_management": {"edits": [{"type": "clear_thinking_1", "keep": {"value": 1}}]},
        "structured_outputs": {"choice": ["a"]},
    }
    names = {CHAT: "chat", TEXT: "completions", MESSAGES: "messages", NATIVE: "generate"}
    for route, name in names.items():
        for field in sorted(WORKS[name]):
            for _ in range(12 if field in examples else 2):
                body = GOOD[route] | {field: mutated(rng, examples.get(field), junk)}
                assert server.http.post(route, content=json.dumps(body)).status_code in (
                    200,
                    400,
                ), body
    unnamed = json.dumps(GOOD[NATIVE] | {"sampling_params": {"\ud800": 1}})
    assert server.http.post(NATIVE, content=unnamed).status_code == 400
