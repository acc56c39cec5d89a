"""A reasoning budget ends the reasoning with `</think>`, and the model then answers."""

import json
from array import array
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tests.api.scripted import logprob_of
from tests.api.served import Served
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
        first.sampling, max_new_tokens=18, min_new_tokens=2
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


@pytest.mark.slow
def test_a_real_model_continues_from_the_mark_with_any_scheduling(tiny_model, template):
    plain = {"messages": HI, "max_tokens": 60, "seed": 3, "ignore_eos": True, "logprobs": True}
    plain |= {"thinking_token_budget": 9, "return_token_ids": True}
    schema = {"type": "array", "items": {"type": "boolean"}, "maxItems": 1}
    bodies = [plain, plain | {"json_schema": schema, "max_tokens": 200}]
    bodies.append(plain | {"thinking_token_budget": 0})
    speculation = "--speculative-algorithm", "NGRAM"
    results = []
    for flags, threads in (["--disable-overlap-schedule"], 1), (speculation, 3):
        served = Served(tiny_model("llama"), "--chat-template", template, "--device", "cpu", *flags)
        with served, ThreadPoolExecutor(threads) as pool:
            replies = [*pool.map(lambda b, s=served: s.http.post(CHAT, json=b).json(), bodies)]
            results.append([reply["choices"] for reply in replies])
            ids = replies[0]["choices"][0]["token_ids"]
            prompt = replies[0]["prompt_token_ids"] + ids[: 9 + len(MARK)]
            sampling = {"max_new_tokens": 43, "sampling_seed": 3, "ignore_eos": True}
            body = {"input_ids": prompt, "sampling_params": sampling}
            assert served.http.post("/generate", json=body).json()["output_ids"] == ids[17:]
    assert results[0] == results[1]
    assert json.loads(results[0][1][0]["message"]["content"]) in ([], [True], [False])
