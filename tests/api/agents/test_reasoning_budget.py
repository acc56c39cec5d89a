"""A reasoning budget ends the reasoning with `</think>`, and the model then answers."""

import json
import pickle
import sys
import types
from array import array
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tests.api.scripted import logprob_of
from tests.text.replies import OFFERED, written

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
EOS, MARK = 258, "</think>"


@pytest.fixture
def template(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("{{ messages[0].content }}<think>{# </think> <arg_key> #}")
    return path


@pytest.fixture
def server(start, template):
    return start(chat_template=template)


@pytest.mark.parametrize("step", [1, 3, 100])
def test_the_reply_is_the_same_however_the_tokens_arrive(server, step):
    with ThreadPoolExecutor() as pool:
        body = {"messages": HI, "thinking_token_budget": 4, "max_tokens": 30, "min_tokens": 14}
        asked = pool.submit(server.post, CHAT, **body)
        first, ids = server.submitted(), server.ids("abcdef</think>dropped")
        for at in range(0, len(ids), step):
            server.send(first, ids[at : at + step], "length" if at + step >= len(ids) else None)
        second = server.submitted()
        server.send(second, [*server.ids("Yes"), EOS], "stop")
        reply = asked.result()
    assert server.aborted() == first.request
    assert second.prompt == first.prompt + array("i", server.ids(f"abcd{MARK}")).tobytes()
    assert second.sampling == msgspec.structs.replace(
        first.sampling, max_new_tokens=18, min_new_tokens=2, generated_in_prompt=12
    )
    [choice], usage = reply["choices"], reply["usage"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("abcd", "Yes")
    assert (usage["prompt_tokens"], usage["reasoning_tokens"]) == (len("Hi<think>"), 12)
    assert (usage["completion_tokens"], choice["finish_reason"]) == (16, "stop")


def test_a_budget_that_is_not_reached_changes_nothing(server):
    server.play("abcd", f"{MARK}A long answer", [EOS], ending="stop")
    plain, limited, idle = (
        server.post(CHAT, messages=HI, seed=1, max_tokens=40, thinking_token_budget=budget)
        for budget in (None, 12, 39)
    )
    assert plain["choices"] == limited["choices"] == idle["choices"]
    server.settle()
    assert server.submits.qsize() == 3
    assert server.submitted().sampling == server.submitted().sampling


def test_each_streamed_choice_has_a_logprob_for_every_token(server):
    server.play("abc", "def", [EOS], ending="stop")
    body = {"thinking_token_budget": 2, "n": 2, "logprobs": True, "top_logprobs": 2}
    chunks = server.post(CHAT, messages=HI, stream=True, **body)
    for index in 0, 1:
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        entries = [e for choice in own if choice["logprobs"] for e in choice["logprobs"]["content"]]
        ids = [*server.ids(f"ab{MARK}abcdef"), EOS]
        assert [entry["logprob"] for entry in entries] == [*map(logprob_of, ids)]
        assert {len(entry["top_logprobs"]) for entry in entries} == {2}
        assert "".join(choice["delta"].get("content") or "" for choice in own) == "abcdef"


def test_a_call_that_the_budget_cuts_stays_reasoning(server):
    call = written("glm47", [("run", {"text": "abc"})])
    server.play(call, [EOS], ending="stop")
    budget = call.index("bc")
    reply = server.post(CHAT, messages=HI, tools=OFFERED, thinking_token_budget=budget)
    message = reply["choices"][0]["message"]
    assert message["reasoning_content"] == call[:budget]
    assert [each["function"]["arguments"] for each in message["tool_calls"]] == ['{"text": "abc"}']


def plugin(name, monkeypatch):
    """What `to_str` gives for one of SGLang's logit processors, whose class is pickled by name."""
    module = "sglang.srt.sampling.custom_logit_processor"
    kind = type(name, (), {"__module__": module})
    for each in "sglang", module:
        monkeypatch.setitem(sys.modules, each, types.SimpleNamespace(**{name: kind}))
    return json.dumps({"callable": pickle.dumps(kind).hex()})


OPEN = "Hi<think>"
BODIES = {
    CHAT: {"messages": HI},
    "/v1/messages": {"messages": HI, "max_tokens": 99},
    "/v1/responses": {"input": "Hi"},
    "/v1/completions": {"prompt": OPEN, "max_tokens": 99},
    "/generate": {"text": OPEN},
}
CUSTOM = {"custom_params": {"thinking_budget": 2}}


@pytest.mark.parametrize(
    ("route", "budget"),
    [
        (CHAT, {"thinking_token_budget": 2}),
        (CHAT, CUSTOM),
        (CHAT, {"reasoning": {"max_tokens": 2}}),
        (CHAT, {"chat_template_kwargs": {"thinking_budget": 2}}),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 2}}),
        ("/v1/responses", {"thinking_token_budget": 2}),
        ("/v1/completions", {"thinking_token_budget": 2}),
        ("/v1/completions", CUSTOM),
        ("/generate", {"max_thinking_tokens": 2}),
        ("/generate", {"sampling_params": CUSTOM}),
        ("/generate", {"sampling_params": {"thinking_token_budget": 2}}),
    ],
)
def test_each_spelling_ends_the_reasoning_on_its_routes(server, monkeypatch, route, budget):
    server.play("abc", [EOS], ending="stop")
    if CUSTOM in (budget, budget.get("sampling_params")):
        name = "Qwen3ThinkingBudgetLogitProcessor"
        budget = budget | {"custom_logit_processor": plugin(name, monkeypatch)}
    server.post(route, **BODIES[route], **budget)
    server.submitted()
    assert array("i", server.submitted().prompt).tolist() == server.ids(f"{OPEN}ab{MARK}")


def test_any_other_plugin_is_refused(server, monkeypatch):
    other = plugin("DisallowedTokensLogitsProcessor", monkeypatch)
    response = server.http.post(CHAT, json={"messages": HI, "custom_logit_processor": other})
    assert response.status_code == 400 and "plugin" in response.text


def test_a_default_budget_holds_unless_a_request_lifts_it(start, template):
    server = start(chat_template=template, default_chat_template_kwargs={"thinking_budget": 1})
    server.play("abc", [EOS], ending="stop")
    replies = [server.post(CHAT, messages=HI, thinking_token_budget=n) for n in (None, 2, -1)]
    assert [r["choices"][0]["message"]["reasoning_content"] for r in replies] == ["a", "ab", "abc"]


def test_reasoning_that_the_model_opens_is_counted_from_its_mark(start, tmp_path):
    (template := tmp_path / "optional.jinja").write_text("{{ messages[0].content }}{# <think> #}")
    server = start(chat_template=template)
    server.play("<think>abc", [EOS], ending="stop")
    reply = server.post(CHAT, messages=HI, thinking_token_budget=2)
    assert reply["choices"][0]["message"]["reasoning_content"] == "ab"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "written", "text"),
    [
        (OPEN, "abcd", f"abc{MARK}abcd"),
        (f"{OPEN}xy", "abcd", f"a{MARK}abcd"),
        (f"{OPEN}wxyz", "abcd", f"{MARK}abcd"),
        (f"{OPEN}x{MARK}", "abcd", "abcd"),
        ("Hi", "abcd", "abcd"),
        ("Hi<th", "ink>abcd", f"ink>abc{MARK}ink>abcd"),
    ],
)
def test_outside_of_chat_the_marks_say_where_the_reasoning_is(
    server, stream, prompt, written, text
):
    server.play(written, [EOS], ending="stop")
    reply = server.post(
        "/generate", text=prompt, max_thinking_tokens=3, return_logprob=True, stream=stream
    )
    reply, ids = reply[-1] if stream else reply, [*server.ids(text), EOS]
    assert (reply["text"], reply["output_ids"]) == (text, ids)
    scores = reply["meta_info"]["output_token_logprobs"]
    assert scores == [[logprob_of(token), token, None] for token in ids]


def test_outside_of_chat_the_models_own_mark_ends_the_count(server):
    server.play(f"a{MARK}" + "b" * 30, [EOS], ending="stop")
    reply = server.post("/generate", text=OPEN, max_thinking_tokens=20)
    assert reply["text"] == f"a{MARK}" + "b" * 30


@pytest.mark.parametrize("route", [CHAT, "/v1/completions"])
def test_a_stop_at_the_mark_ends_the_reply_at_the_budget(server, route):
    server.play("abc", [EOS], ending="stop")
    [choice] = server.post(route, **BODIES[route], thinking_token_budget=2, stop=MARK)["choices"]
    assert (choice.get("text") or choice["message"]["reasoning_content"]) == "ab"
    assert (choice["finish_reason"], choice["matched_stop"]) == ("stop", MARK)
    server.settle()
    assert server.submits.qsize() == 1


def test_outside_of_chat_a_grammar_cannot_follow_a_budget(server):
    body = {"prompt": OPEN, "regex": "a", "thinking_token_budget": 2}
    response = server.http.post("/v1/completions", json=body)
    assert (response.status_code, response.json()["param"]) == (400, "regex")
