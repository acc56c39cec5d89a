"""Replies as items and events, whole and streamed."""

import json
import random

import openai
import pydantic
import pytest

from redline.api import event_stream
from tests.api.agents.test_agents import CALLS, REPLY, THOUGHT, prompt_of, say
from tests.api.responses.checked import ROUTE, assembled, events_in, refusal, respond, without_ids
from tests.api.scripted import logprob_of
from tests.text.replies import SCHEMAS, written

TOOLS = [{"type": "function", "name": n, "parameters": s} for n, s in SCHEMAS.items()]
NOTE = {"type": "custom", "name": "note", "description": "Keeps a note."}
each_delivery = pytest.mark.parametrize(("stream", "step"), [(False, 1), (True, 1), (True, 1000)])


def calling(*calls):
    return "</think>" + written("glm47", calls)


@each_delivery
def test_reasoning_text_and_calls_are_separate_items(server, stream, step):
    say(server, REPLY, step)
    response = respond(server.http, stream, tools=TOOLS, metadata={"a": "b"}, temperature=0.5)
    reasoning, message, *calls = response["output"]
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Let me see."}]
    assert (message["content"][0]["text"], response["status"]) == ("Reading.", "completed")
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == CALLS
    assert len({call["call_id"] for call in calls}) == 2
    assert [response[key] for key in ("tools", "metadata", "temperature")] == [
        TOOLS,
        {"a": "b"},
        0.5,
    ]
    prompt_tokens, output_tokens = len(server.submitted().prompt) // 4, len(REPLY.encode()) + 1
    assert response["usage"] == {
        "input_tokens": prompt_tokens,
        "input_tokens_details": {"cached_tokens": 1, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": len(THOUGHT)},
        "total_tokens": prompt_tokens + output_tokens,
    }


def test_a_stream_adds_up_to_the_whole_reply_wherever_that_is_cut(server):
    rng, tools = random.Random(0), [*TOOLS, NOTE]
    reply = REPLY + written("glm47", [("note", {"input": 'a"\n'})]) + "Done."
    for _ in range(25):
        text, ending = reply[: rng.randrange(len(reply) + 1)], rng.choice(["stop", "length"])
        say(server, text, rng.choice([1, 3, 50]), ending)
        whole, streamed = (respond(server.http, stream, tools=tools) for stream in (False, True))
        assert without_ids(whole["output"]) == without_ids(streamed["output"]), text
        assert (whole["status"], whole["usage"]) == (streamed["status"], streamed["usage"])


def test_the_clients_own_helpers_parse_a_stream(server):
    class Place(pydantic.BaseModel):
        city: str

    say(server, 'Hm.</think>{"city": "Oslo"}', 3)
    with server.openai.responses.stream(model="m", input="Hi", text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Oslo")
    schema = {"type": "json_schema", "json_schema": {"schema": Place.model_json_schema()}}
    schema["json_schema"]["schema"]["additionalProperties"] = False
    server.post(
        "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], response_format=schema
    )
    ours, chats = (json.loads(server.submitted().sampling.grammar) for _ in range(2))
    assert ours == chats


@each_delivery
def test_a_cut_reply_is_incomplete_and_offers_no_half_of_a_custom_call(server, stream, step):
    say(server, calling(("run", {"text": "first half"}))[:-30], step, "length")
    response = respond(server.http, stream, tools=TOOLS, max_output_tokens=10**9)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    [call] = response["output"]
    assert (call["status"], call["arguments"]) == ("incomplete", '{"text": "firs')
    say(server, calling(("note", {"input": "rm -r build/old"}))[:-28], step, "length")
    assert respond(server.http, stream, tools=[NOTE])["output"] == []


@each_delivery
def test_a_call_that_the_model_wrote_wrongly_is_passed_on_for_the_agent_to_report(
    server, stream, step
):
    say(server, calling(("run", {"text": "first half"}))[:-30], step)
    response = respond(server.http, stream, tools=TOOLS)
    [call] = response["output"]
    assert (response["status"], call["status"]) == ("completed", "incomplete")
    with pytest.raises(ValueError):
        json.loads(call["arguments"])
    say(server, calling(("note", {"input": "rm -r build/old"}))[:-28], step)
    response = respond(server.http, stream, tools=[NOTE])
    assert (response["status"], response["output"]) == ("incomplete", [])


@each_delivery
def test_a_reply_without_an_answer_has_an_empty_message(server, stream, step):
    say(server, "Hm.</think>", step)
    assert respond(server.http, stream)["output"][1]["content"][0]["text"] == ""


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_goes_where_the_client_looks_and_comes_back_from_there(server, stream):
    say(server, "Hm, é.</think>Yes.")
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    reasoning, message = respond(server.http, stream, **asked)["output"]
    assert reasoning["summary"] == [{"type": "summary_text", "text": "Hm, é."}]
    for kept in "summary", "encrypted_content":
        say(server, "")
        respond(server.http, input=["Hi", {"type": "reasoning", kept: reasoning[kept]}, message])
        assert prompt_of(server)["messages"][1]["reasoning_content"] == "Hm, é."
    say(server, "Hm.</think>Yes.")
    assert respond(server.http, stream, store=False)["output"][0]["encrypted_content"]
    assert len(respond(server.http, stream, include_reasoning=False)["output"]) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("tool", "call", "item"),
    [
        (
            NOTE,
            ("note", {"input": ' {"a": 1}\n'}),
            {"type": "custom_tool_call", "name": "note", "input": ' {"a": 1}\n'},
        ),
        (
            {"type": "namespace", "name": "desk", "description": "Paper.", "tools": [NOTE]},
            ("desk.note", {"input": "12"}),
            {"type": "custom_tool_call", "name": "note", "namespace": "desk", "input": "12"},
        ),
        (
            {"type": "namespace", "name": "jobs", "description": "", "tools": TOOLS},
            ("jobs.run", {"count": 1}),
            {
                "type": "function_call",
                "name": "run",
                "namespace": "jobs",
                "arguments": '{"count": 1}',
            },
        ),
        (
            {"type": "shell", "environment": {"type": "local"}},
            ("shell", {"commands": ["ls"]}),
            {"type": "shell_call", "action": {"commands": ["ls"]}},
        ),
        (
            {"type": "local_shell"},
            ("local_shell", {"command": ["ls"]}),
            {"type": "local_shell_call", "action": {"type": "exec", "env": {}, "command": ["ls"]}},
        ),
        (
            {"type": "apply_patch"},
            ("apply_patch", operation := {"type": "create_file", "path": "a", "diff": "+a"}),
            {"type": "apply_patch_call", "operation": operation},
        ),
        (
            {"type": "tool_search", "execution": "client"},
            ("tool_search", {"query": "a"}),
            {"type": "tool_search_call", "execution": "client", "arguments": {"query": "a"}},
        ),
    ],
    ids=["custom", "custom in namespace", "namespace", "shell", "local_shell", "patch", "search"],
)
def test_each_kind_of_tool_has_its_item_which_reads_back_as_the_call(
    server, stream, tool, call, item
):
    say(server, calling(call), 5)
    output = respond(server.http, stream, tools=[tool])["output"]
    assert without_ids(output) == [item | {"status": "completed"}]
    assert call[0] in [each["function"]["name"] for each in prompt_of(server)["tools"]]
    respond(server.http, input=["Hi", *output])
    [read_back] = prompt_of(server)["messages"][1]["tool_calls"]
    assert read_back["function"] == {"name": call[0], "arguments": call[1]}


def test_a_model_may_leave_out_the_namespace_or_rename_the_input(server):
    say(server, calling(("note", {"text": "a"})))
    desk = {"type": "namespace", "name": "desk", "description": "", "tools": [NOTE]}
    [call] = respond(server.http, tools=[desk])["output"]
    assert (call["namespace"], call["name"], call["input"]) == ("desk", "note", "a")


@pytest.mark.parametrize("step", [1, 1000])
def test_logprobs_are_those_of_the_answers_tokens(server, step):
    say(server, "Hm.</think>Yes.", step)
    events = events_in(
        server.http.post(ROUTE, json={"input": "Hi", "top_logprobs": 2, "stream": True}).text
    )
    response = assembled(events)
    listed = response["output"][1]["content"][0]["logprobs"]
    assert [(each["token"], each["logprob"]) for each in listed] == [
        (text, logprob_of(token)) for text, token in zip("Yes.", server.ids("Yes."), strict=True)
    ]
    assert {len(each["top_logprobs"]) for each in listed} == {2}
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [each for event in deltas for each in event["logprobs"]] == listed
    assert respond(server.http, top_logprobs=2)["output"][1]["content"][0]["logprobs"] == listed
    assert server.openai.responses.retrieve(response["id"]).output_text == "Yes."
    assert "together with tools" in refusal(server.http, top_logprobs=2, tools=TOOLS)["message"]


def test_a_failure_in_a_stream_reaches_both_kinds_of_client(server):
    say(server, "Hm", ending="error")
    events = events_in(server.http.post(ROUTE, json={"input": "Hi", "stream": True}).text)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert events[-1]["response"]["error"]["code"] == "server_error"
    with pytest.raises(openai.APIError, match="why"):
        list(server.openai.responses.create(model="m", input="Hi", stream=True))


def test_a_waiting_stream_gets_events_and_can_be_aborted_by_its_id(server, monkeypatch):
    monkeypatch.setattr(event_stream, "OPENING_SECONDS", 0.01)
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.01)
    server.steps = None
    with server.openai.responses.stream(model="m", input="Hi") as stream:
        created, *waiting = (next(stream) for _ in range(4))
        assert {event.type for event in waiting} == {"response.in_progress"}
        server.http.post("/abort_request", json={"rid": created.response.id})
        *_, last = stream
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", None)
