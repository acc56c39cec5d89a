"""The prompts that requests become, and what each field of the installed client does."""

import json
import logging
import random
import typing
from collections.abc import Iterable

import pytest
from openai.types.responses import ResponseInputItemParam, ToolParam
from openai.types.responses.input_token_count_params import InputTokenCountParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import get_type_hints, is_typeddict

from redline.api.responses.request import ResponsesRequest
from redline.api.responses.store import ResponseStore
from redline.engine import logs
from redline.engine.frontend.field_table import HARMLESS, REFUSED, WORKS, WORKS_NESTED
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.openai.chat_prompt import render_chat
from tests.api.agents.test_agents import mutated, prompt_of, say
from tests.api.responses.checked import ROUTE, refusal, respond
from tests.api.responses.test_output import NOTE, TOOLS, calling
from tests.engine.frontend.test_field_table import objects_in
from tests.text.custom.test_grammars import accepts, matcher_of
from tests.text.replies import OFFERED

RUN = {"type": "function_call", "call_id": "1", "name": "run", "arguments": '{"count": 1}'}
HISTORY = [
    {"role": "developer", "content": [{"type": "input_text", "text": "No jokes."}]},
    {"type": "message", "role": "user", "content": "Count."},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"role": "assistant", "content": [{"type": "output_text", "text": "Counting."}]},
    RUN,
    RUN | {"call_id": "2", "arguments": '{"text": "first half, '},
    {"type": "function_call_output", "call_id": "1", "output": "one"},
    {
        "type": "function_call_output",
        "call_id": "2",
        "output": [{"type": "input_text", "text": "cut"}],
    },
]
DIGITS = {"type": "grammar", "syntax": "lark", "definition": "start: INT\n%import common.INT"}


def seen(server, **body):
    say(server, "")
    respond(server.http, **body)
    return prompt_of(server)


def names_offered(server, **body):
    return [tool["function"]["name"] for tool in seen(server, **body)["tools"] or ()]


def example(annotation):
    """A value of the type, with every optional field."""
    if is_typeddict(annotation):
        return {name: example(each) for name, each in get_type_hints(annotation).items()}
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return inner[0]
    if origin is typing.Union:
        return example(inner[0])
    if isinstance(origin, type) and origin is not dict and issubclass(origin, Iterable):
        return [example(inner[0])]
    return {str: "a", int: 1, float: 1.0, bool: False}.get(annotation, {})


def test_a_history_gives_the_prompt_that_it_gives_in_chat(prompts):
    calls = [{"id": each["call_id"], "function": each} for each in HISTORY[4:6]]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "No jokes."},
        {"role": "user", "content": "Count."},
        {
            "role": "assistant",
            "content": "Counting.",
            "reasoning_content": "Hm.",
            "tool_calls": calls,
        },
        {"role": "tool", "tool_call_id": "1", "content": "one"},
        {"role": "tool", "tool_call_id": "2", "content": "cut"},
    ]
    for effort in "none", "low":
        body = {"instructions": "Be brief.", "input": HISTORY, "tools": TOOLS}
        given = Fields(body | {"reasoning": {"effort": effort, "context": "all_turns"}})
        chat = ResponsesRequest(given, prompts.processor, ResponseStore(None)).chat
        expected = prompts.chat(
            messages, tools=OFFERED, reasoning_effort=effort, preserve_thinking=True
        )
        assert render_chat(chat, prompts.processor).text == expected


def test_every_item_of_the_installed_client_is_taken_in_any_order(prompts):
    items = [example(kind) for kind in objects_in(ResponseInputItemParam)]
    items = [item for item in items if item["type"] != "item_reference"]
    told = [{"text": "Found "}, {"type": "encrypted_content", "encrypted_content": "it."}]
    items.append({"type": "agent_message", "author": "b", "content": told})
    rng = random.Random(0)
    for _ in range(3):
        rng.shuffle(items)
        given = Fields({"input": [*items, "Go on."]})
        chat = ResponsesRequest(given, prompts.processor, ResponseStore(None)).chat
        prompt = render_chat(chat, prompts.processor).text
        assert "Found it." in prompt and "Go on." in prompt


def test_pictures_in_a_history_become_notes_and_results_of_other_servers_text(server):
    picture = "data:image/png;base64," + "A" * 9000
    history = [
        "Look.",
        {"type": "web_search_call", "id": "w", "action": {"type": "search", "query": "owls"}},
        {"type": "image_generation_call", "id": "i", "result": picture},
        {"type": "computer_call", "call_id": "1", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "1", "output": {"image_url": picture}},
        RUN,
        {"type": "function_call_output", "output": [{"type": "input_image", "image_url": picture}]},
        {"type": "reasoning", "encrypted_content": picture},
        {"type": "compaction", "encrypted_content": picture},
    ]
    shown = json.dumps(seen(server, input=history))
    assert "owls" in shown and shown.count("image here was left out") == 2 and "AAAA" not in shown


def test_only_the_tools_that_the_client_runs_are_offered_and_the_log_says_so_once(
    server, caplog, monkeypatch
):
    monkeypatch.setattr(logs, "_warned", set())
    tools = [example(kind) | {"name": f"t{at}"} for at, kind in enumerate(objects_in(ToolParam))]
    say(server, "")
    with caplog.at_level(logging.WARNING):
        served, _ = (respond(server.http, tools=tools)["tools"] for _ in range(2))
    kinds = {tool["type"] for tool in served}
    assert kinds == {"function", "custom", "namespace", "local_shell", "apply_patch"}
    assert len(prompt_of(server)["tools"]) == len(served)
    for kind in {tool["type"] for tool in tools} - kinds:
        assert caplog.text.count(f"'{kind}'") == 1


def test_a_history_can_load_and_remove_tools_and_change_settings(server):
    desk = {"type": "namespace", "name": "desk", "description": "Paper.", "tools": [NOTE]}
    found = {"type": "tool_search_output", "call_id": "1", "tools": [desk, TOOLS[0]]}
    history = [{"type": "additional_tools", "tools": [NOTE]}, "Hi", found]

    def update(**more):
        history.append({"type": "configuration_update", **more})
        return names_offered(server, input=history, tools=TOOLS)

    assert update() == ["run", "run_all", "note", "desk.note"]
    gone = [{"type": "namespace", "name": "desk"}, {"type": "function", "name": "run"}]
    assert update(tools={"remove": gone}) == ["run_all", "note"]
    again = [{"reference": gone[1]}, {"definition": {"type": "apply_patch"}}]
    assert update(tools={"replace": again}) == ["run", "apply_patch"]
    update(reasoning={"effort": "none"}, text={"format": {"type": "json_object"}})
    respond(server.http, input=history, tool_choice="none", reasoning={"effort": "high"})
    submit = server.submitted()
    assert '"json_schema"' in submit.sampling.grammar and "think" not in submit.sampling.grammar


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("auto", "text run digits"),
        ("required", "run digits"),
        ({"type": "function", "name": "run"}, "run"),
        ({"type": "custom", "name": "note"}, "digits"),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [NOTE, {"type": "mcp"}]},
            "text digits",
        ),
    ],
)
def test_the_grammar_allows_what_the_choice_and_the_custom_tool_do(server, choice, allowed):
    say(server, "")
    respond(server.http, tools=[*TOOLS, NOTE | {"format": DIGITS}], tool_choice=choice)
    matcher = matcher_of(server.submitted().sampling.grammar)
    replies = {
        "text": "</think>Hi",
        "run": calling(("run", {"count": 1})),
        "digits": calling(("note", {"input": "12"})),
        "letters": calling(("note", {"input": "ab"})),
    }
    assert [name for name, reply in replies.items() if accepts(matcher, reply)] == allowed.split()


def test_verbosity_is_asked_for_and_a_prewarm_generates_nothing(server):
    [system, _] = seen(server, instructions="Help.", text={"verbosity": "low"})["messages"]
    assert system["content"] == "Help.\n\nKeep your answers short."
    server.play()
    response = respond(server.http, prompt_cache_options={"prewarm": True})
    assert (response["status"], response["output"]) == ("completed", [])
    assert server.submitted().sampling.max_new_tokens == 0


def test_an_overflow_has_openais_code_unless_the_oldest_messages_may_go(server):
    limit, history = server.processor.max_length, ["The task."]
    for turn in range(40):
        result = {
            "type": "function_call_output",
            "call_id": "1",
            "output": f"{turn} " + "." * (limit // 20),
        }
        history += [RUN, result]
    error = refusal(server.http, input=history)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    body = {"input": history, "instructions": "Help."}
    system, user, first, *_, last = messages = seen(server, **body, truncation="auto")["messages"]
    assert (system["content"], user["content"], first["role"]) == (
        "Help.",
        "The task.",
        "assistant",
    )
    assert last["content"].startswith("39 ") and len(messages) > 4
    counts = [
        server.openai.responses.input_tokens.count(**body, truncation=mode).input_tokens
        for mode in ("auto", "disabled")
    ]
    assert counts[0] <= limit * 7 / 8 and limit < counts[1]
    assert refusal(server.http, input="." * 2 * limit, truncation="auto")["code"] == error["code"]


def test_most_truncated_turns_start_where_the_one_before_did(server):
    filler = "." * (server.processor.max_length // 20)
    history = [f"{turn} {filler}" for turn in range(60)]
    prompts = (seen(server, input=history[:end], truncation="auto") for end in range(40, 60))
    assert 1 < len({prompt["messages"][0]["content"] for prompt in prompts}) <= 5


@pytest.mark.parametrize("request_type", [ResponseCreateParamsStreaming, InputTokenCountParams])
def test_every_field_of_the_installed_client_is_in_the_table(request_type):
    works = WORKS["responses"] | WORKS_NESTED | {"prompt_cache_options", "stream_options"}
    known = works | REFUSED.keys() | HARMLESS.keys() | {"prompt", "context_management"}
    served = {
        "function",
        "custom",
        "namespace",
        "shell",
        "local_shell",
        "apply_patch",
        "tool_search",
    }
    unknown, waiting = set(), [("", request_type)]
    while waiting:
        outer, kind = waiting.pop()
        hints = get_type_hints(kind)
        is_typed = outer in ("tools", "tool_choice", "environment")
        if is_typed and example(hints["type"]) not in (*served, "allowed_tools", "local"):
            continue  # the tool is left out, and a choice of it refused
        for field, annotation in hints.items():
            path = f"{outer}.{field}".lstrip(".")
            unknown |= {path} - known
            if path in works and path != "input":  # any item is taken
                waiting += [(field, each) for each in objects_in(annotation)]
    assert not unknown


def test_refused_fields_are_refused_and_harmless_ones_change_nothing(server):
    for name in (name for name in REFUSED if "." not in name):
        assert refusal(server.http, **{name: 2})["param"] == name
    hints = get_type_hints(ResponseCreateParamsStreaming)
    harmless = {name: example(hints[name]) for name in hints.keys() & HARMLESS.keys()}
    say(server, "")
    for more in {}, harmless:
        respond(server.http, seed=1, **more)
    plain, other = server.submitted(), server.submitted()
    assert (plain.prompt, plain.sampling) == (other.prompt, other.sampling)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": None}, "input"),
        ({"input": 7}, "input"),
        (
            {"instructions": "a", "input": [*HISTORY, {"role": "boss", "content": "a"}]},
            "input[8].role",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
        ),
        ({"input": ["Hi", {"type": "compaction_trigger"}]}, "input[1]"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "body"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"prompt": {"id": "a"}}, "prompt"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"reasoning": {"experimental": {"persistent": {}}}}, "reasoning.experimental"),
        ({"text": {"format": {"type": "json_schema", "schema": 1}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
        ({"tools": [{"type": "web_search"}, {"name": "a b"}]}, "tools[1].name"),
        ({"tools": OFFERED}, "tools[0].name"),
        ({"tools": [NOTE, NOTE]}, "tools[1]"),
        (
            {"tools": [NOTE | {"format": DIGITS | {"definition": "a"}}]},
            "tools[0].format.definition",
        ),
        ({"tools": [NOTE | {"format": DIGITS | {"definition": "start: /(?=a)/"}}]}, "tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_does(server, body, field):
    error = refusal(server.http, **body)
    assert error["param"] == field and error["message"].startswith(f"{field}: ")


def test_no_value_in_any_field_gets_a_server_error(server):
    say(server, "a")
    rng = random.Random(0)
    junk = [True, -1, 0.5, 1e400, "", "\ud800", [], [[]], [None], {}, {"type": []}, {"id": {}}]
    tools = [example(kind) | {"name": f"t{at}"} for at, kind in enumerate(objects_in(ToolParam))]
    items = [example(kind) for kind in objects_in(ResponseInputItemParam)]
    examples = {
        "input": lambda: rng.sample(items, 2),
        "tools": lambda: [NOTE | {"format": DIGITS}, *rng.sample(tools, 2)],
        "tool_choice": lambda: {"type": "allowed_tools", "mode": "auto", "tools": [NOTE]},
        "reasoning": lambda: {"effort": "low", "summary": "auto", "context": "auto"},
        "text": lambda: {"format": {"type": "json_object"}, "verbosity": "low"},
    }
    for field in sorted(WORKS["responses"] | {"metadata", "store", "user"}):
        for _ in range(30 if field in examples else 2):
            value = mutated(rng, examples[field]() if field in examples else None, junk)
            body = {"input": "Hi", "tools": [NOTE], field: value}
            reply = server.http.post(ROUTE, content=json.dumps(body))
            assert reply.status_code in (200, 400), body
            if reply.status_code == 200 and body.get("store") is None and not body.get("stream"):
                assert server.http.get(f"{ROUTE}/{reply.json()['id']}/input_items").is_success
