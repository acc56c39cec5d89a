"""Over HTTP, a call arrives as the model meant it, and reasoning hides no call and no answer."""

import json

import pytest

from redline.text.matcher import Matcher, read_vocabulary
from tests.api.scripted import ScriptedServer
from tests.text.replies import unmarked, written
from tests.text.schemas.languages import language

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
EOS = 258
FIND = {
    "properties": {"folder": {"type": "string"}, "pattern": {"type": "string"}},
    "required": ["pattern"],
}
each_client = pytest.mark.parametrize("stream", [False, True])
each_route = pytest.mark.parametrize("route", [CHAT, MESSAGES])


@pytest.fixture(scope="module")
def servers(tiny_model, tmp_path_factory):
    """Gives the server for a syntax. Its template opens the reasoning."""
    template = tmp_path_factory.mktemp("calls") / "template.jinja"
    template.write_text("{{ messages[0].content }}<think>{# </think> #}")
    started = {}

    def server_for(syntax):
        if syntax not in started:
            settings = {"chat_template": template, "tool_call_parser": syntax}
            started[syntax] = ScriptedServer(tiny_model("llama"), **settings)
        return started[syntax]

    yield server_for
    for server in started.values():
        server.close()


def ask(server, route, stream, text, schema=FIND, stop=None, **fields):
    """Has the model write `text`. Returns the content, each call's JSON, and the finish reason."""
    server.settle()
    while not server.submits.empty():
        server.submits.get()
    ids = [*server.ids(text), EOS]
    server.play(*(ids[at : at + 3] for at in range(0, len(ids), 3)), ending="stop")
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": stream, **fields}
    if route == CHAT:
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        return _read_chat(server.post(route, tools=tools, stop=stop, **body), stream)
    body |= {"tools": [{"name": "f", "input_schema": schema}], "stop_sequences": stop}
    return _read_message(server.http.post(route, json=body).text, stream)


def _read_chat(reply, stream):
    choices = [chunk["choices"][0] for chunk in (reply if stream else [reply])]
    messages = [choice["delta" if stream else "message"] for choice in choices]
    calls = {}
    for call in (call for message in messages for call in message.get("tool_calls") or ()):
        calls[call["index"]] = calls.get(call["index"], "") + call["function"]["arguments"]
    content = "".join(message.get("content") or "" for message in messages)
    return content, [*calls.values()], choices[-1]["finish_reason"]


def _read_message(text, stream):
    words = {"tool_use": "tool_calls", "max_tokens": "length"}
    if not stream:
        reply = json.loads(text)
        calls = [json.dumps(block["input"]) for block in reply["content"] if "input" in block]
        content = "".join(block.get("text", "") for block in reply["content"])
        return content, calls, words.get(reply["stop_reason"], "stop")
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    deltas = [(event.get("index"), event["delta"]) for event in events if "delta" in event]
    calls = {}
    for index, delta in deltas:
        if "partial_json" in delta:
            calls[index] = calls.get(index, "") + delta["partial_json"]
    content = "".join(delta.get("text", "") for _, delta in deltas)
    return content, [*calls.values()], words.get(deltas[-1][1]["stop_reason"], "stop")


def called(arguments):
    return "", [json.dumps(arguments)], "tool_calls"


@each_route
@each_client
def test_an_argument_that_holds_markup_arrives_whole(servers, route, stream):
    arguments = {"pattern": '<plugin>\n  <parameter name="depth">3</parameter>\n</plugin>'}
    text = "Hm.</think>" + written("qwen3_coder", [("f", arguments)])
    assert ask(servers("qwen3_coder"), route, stream, text) == called(arguments)


@each_route
@each_client
def test_a_call_is_not_lost_in_unclosed_reasoning(servers, route, stream):
    server, thought = servers("qwen3_coder"), "I need a <tool_call> here.\n"
    text = thought + written("qwen3_coder", [("f", {"pattern": "a"})])
    assert ask(server, route, stream, text) == called({"pattern": "a"})
    assert ask(server, route, stream, thought) == ("", [], "stop")


def test_a_call_that_ends_the_reasoning_is_not_counted_as_reasoning(servers):
    server = servers("qwen3_coder")
    ask(server, CHAT, False, "Hm." + written("qwen3_coder", [("f", {"pattern": "a"})]))
    tools = [{"type": "function", "function": {"name": "f"}}]
    usage = server.post(CHAT, messages=[{"role": "user", "content": "Hi"}], tools=tools)["usage"]
    assert usage["reasoning_tokens"] == len("Hm.")


@each_route
@each_client
def test_a_type_declared_in_a_union_is_kept(servers, route, stream):
    members = [{"postcode": {"type": "string"}}, {"latitude": {"type": "number"}}]
    schema = {"oneOf": [{"properties": each} for each in members]}
    text = "</think>" + written("glm47", [("f", {"postcode": "10115"})])
    assert ask(servers("glm47"), route, stream, text, schema) == called({"postcode": "10115"})


@pytest.mark.parametrize("syntax", ["glm47", "qwen3_coder", "qwen"])
def test_a_required_call_keeps_an_optional_argument_that_comes_late(servers, syntax):
    server, arguments = servers(syntax), {"pattern": "*.py", "folder": "src"}
    text = "</think>" + written(syntax, [("f", arguments)])
    assert ask(server, CHAT, False, text, tool_choice="required") == called(arguments)
    vocabulary = read_vocabulary(server.processor.tokenizer, server.processor.vocab, [EOS])
    matcher = Matcher(vocabulary, server.submitted().sampling.grammar)
    for token in *server.ids(text), EOS:
        assert matcher.prepare()[token // 32] >> token % 32 & 1
        matcher.advance([token])


@each_route
@each_client
def test_a_stop_string_ends_the_answer_and_not_the_reasoning_or_a_call(servers, route, stream):
    server, thought = servers("glm47"), "One.\n\nTwo.</think>\n\n"
    assert ask(server, route, stream, f"{thought}A.\n\nB.", stop=["\n\n"]) == ("A.", [], "stop")
    text = thought + written("glm47", [("f", {"pattern": "a\n\nb"})])
    assert ask(server, route, stream, text, stop=["\n\n"]) == called({"pattern": "a\n\nb"})


@each_route
@each_client
@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("glm47", "<tool_call>f<arg_key>pattern</arg_key><arg_value>/tmp/"),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"pattern": "a"b"}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "argu'),
    ],
)
def test_an_unreadable_call_is_reported_as_incomplete(servers, route, stream, syntax, text):
    content, calls, reason = ask(servers(syntax), route, stream, f"</think>{text}")
    assert (content, len(calls), reason) == ("", int(stream or route == CHAT), "length")
    for arguments in calls:
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


def test_an_unstreamed_message_keeps_a_numbers_digits(servers):
    server, number = servers("glm47"), "0.10000000000000000000001"
    ask(server, MESSAGES, False, "</think>" + written("glm47", [("f", {"n": number})]))
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f"}]}
    assert f'{{"n": {number}}}' in server.http.post(MESSAGES, json=body).text


@each_route
@each_client
@pytest.mark.parametrize("syntax", ["qwen3_coder", "deepseekv4"])
def test_a_call_without_its_outer_mark_is_a_call(servers, route, stream, syntax):
    text = "Hm.</think>Looking.\n" + unmarked(syntax, [("f", {"pattern": "x"})])
    marked = "Hm.</think>Looking.\n" + written(syntax, [("f", {"pattern": "x"})])
    content, calls, finish = ask(servers(syntax), route, stream, text)
    assert (content, [*map(json.loads, calls)]) == ("Looking.", [{"pattern": "x"}])
    assert finish == ask(servers(syntax), route, stream, marked)[2]


@each_route
def test_a_forced_tool_whose_schema_cannot_be_compiled_is_served(servers, route):
    server, text = servers("qwen"), "</think>" + written("qwen", [("f", {"n": 5})])
    schema = {"properties": {"n": {"type": "integer", "minimum": 2, "maximum": 1}}}
    choice = "required" if route == CHAT else {"type": "any"}
    _, calls, _ = ask(server, route, False, text, schema, tool_choice=choice)
    assert [*map(json.loads, calls)] == [{"n": 5}]
    assert language(server.submitted().sampling.grammar)(text)
