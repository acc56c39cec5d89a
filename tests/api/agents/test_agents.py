"""Tool calls and reasoning on the wire, as OpenAI's and Anthropic's own clients read them."""

import json
import random

import anthropic
import openai
import pytest

from redline.spec.messages import Load, StepOutputs
from tests.api.scripted import ScriptedServer
from tests.text.replies import OFFERED, SCHEMAS, written

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
CALLS = [("run", {"text": "/a", "count": 1}), ("run", {"text": "/b é", "x": {"a": [1]}})]
THOUGHT = "Let me see.</think>"
REPLY = f"{THOUGHT}\nReading.\n{written('glm47', CALLS)}"
EOS, KEY = 258, "sesame-1234"
# It shows what it was given, and has the marks of GLM's.
TEMPLATE = """{# <arg_key> #}{{ {"messages": messages, "tools": tools} | tojson }}
{{- "</think>" if enable_thinking is false else "<think>" }}"""


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("agents") / "template.jinja"
    template.write_text(TEMPLATE)
    server = ScriptedServer(tiny_model("llama"), chat_template=template, api_key=KEY)
    server.http.headers["Authorization"] = f"Bearer {KEY}"
    url = str(server.http.base_url)
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as server.openai,
        anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as server.anthropic,
    ):
        yield server
    server.close()


def say(server, text, step=1000, ending="stop"):
    """`step` tokens arrive at once, as they do under speculation."""
    server.settle()
    while not server.submits.empty():
        server.submits.get()
    ids = server.ids(text) + [EOS] * (ending == "stop")
    server.play(*(ids[at : at + step] for at in range(0, len(ids), step)), ending=ending)


def prompt_of(server):
    ids = memoryview(server.submitted().prompt).cast("i").tolist()
    return json.JSONDecoder().raw_decode(server.processor.tokenizer.decode(ids))[0]


def complete(server, stream, **body):
    body = {"model": "m", "messages": HI, "tools": OFFERED} | body
    if not stream:
        return server.openai.chat.completions.create(**body)
    with server.openai.chat.completions.stream(
        stream_options={"include_usage": True}, **body
    ) as events:
        return events.until_done().current_completion_snapshot


def create(server, stream, **body):
    body = {"model": "m", "max_tokens": 64000, "messages": HI, "tools": TOOLS, "timeout": 60} | body
    if not stream:
        return server.anthropic.messages.create(**body)
    with server.anthropic.messages.stream(**body) as events:
        return events.get_final_message()


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


each_delivery = pytest.mark.parametrize(("stream", "step"), [(0, 1), (1, 1), (1, 7), (1, 1000)])


@each_delivery
def test_openai_gets_reasoning_content_and_separate_calls(server, stream, step):
    say(server, REPLY, step)
    reply = complete(server, stream)
    [choice] = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Let me see.", "Reading.")
    assert (calls_of(choice.message), choice.finish_reason) == (CALLS, "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(THOUGHT)
    assert prompt_of(server)["tools"] == OFFERED and not server.submits.qsize()


@each_delivery
def test_anthropic_gets_a_block_for_each(server, stream, step):
    say(server, REPLY, step)
    reply = create(server, stream)
    thinking, text, *uses = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == (
        "Let me see.",
        "Reading.",
        "tool_use",
    )
    assert [(use.name, use.input) for use in uses] == CALLS and uses[0].id != uses[1].id
    usage, prompt_tokens = reply.usage, len(server.submitted().prompt) // 4
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (prompt_tokens - 1, 1)
    assert usage.output_tokens == len(REPLY.encode()) + 1
    counted = server.anthropic.messages.count_tokens(model="m", messages=HI, tools=TOOLS)
    assert counted.input_tokens == prompt_tokens


def test_both_apis_make_one_prompt_of_one_history(server):
    say(server, "Done.")
    call = {"id": "1", "type": "function", "function": {"name": "run_all", "arguments": "null"}}
    said = {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
    complete(
        server, False, messages=[{"role": "system", "content": "Be brief."}, *HI, said, result, *HI]
    )
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "tool_use", "id": "1", "name": "run_all", "input": {}},
    ]
    answer = [
        {"type": "tool_result", "tool_use_id": "1", "content": "ok"},
        {"type": "text", "text": "Hi"},
    ]
    system = [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: 1", "Be brief.")]
    history = [*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": answer}]
    create(server, False, system=system, messages=history)
    assert prompt_of(server) == prompt_of(server)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_the_limit_cuts_is_not_passed_off_as_whole(server, stream):
    say(server, REPLY[: REPLY.index(">/a") + 7], 3, ending="length")
    [choice] = complete(server, stream).choices
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments == '{"text": "/a'
    assert create(server, stream).stop_reason == "max_tokens"


def test_without_parallel_calls_the_reply_ends_at_the_first(server):
    say(server, REPLY, 5)
    reply = complete(server, True, parallel_tool_calls=False)
    assert calls_of(reply.choices[0].message) == CALLS[:1]
    # Only the start of the next call shows that the closing marks were not part of an argument.
    assert reply.usage.completion_tokens == REPLY.rindex("<arg_key>text") + len("<arg_key>")


def test_nothing_after_eos_counts_as_reasoning(server):
    say(server, "")
    server.play([*server.ids("a"), EOS, *server.ids("bc")], ending="stop")
    usage = server.post(CHAT, messages=HI)["usage"]
    assert usage["reasoning_tokens"] == usage["completion_tokens"] == 2


def test_thinking_can_be_turned_off_kept_in_the_content_or_sent_whole(server):
    say(server, "a b</think>c", 1)
    for off in (
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"separate_reasoning": False},
    ):
        message = server.post(CHAT, messages=HI, **off)["choices"][0]["message"]
        assert (message["content"], message["reasoning_content"]) == ("a b</think>c", None)
    [block] = create(server, True, thinking={"type": "disabled"}, tools=[]).content
    assert block.text == "a b</think>c"
    chunks = server.post(CHAT, messages=HI, stream=True, stream_reasoning=False)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas[1:-1] == [
        {"reasoning_content": "a b"},
        {"reasoning_content": None, "content": "c"},
    ]


def test_json_content_may_quote_a_call(server):
    content = json.dumps({"a": written("glm47", CALLS)})
    say(server, THOUGHT + content)
    [choice] = complete(server, False, response_format={"type": "json_object"}).choices
    assert (choice.message.content, choice.message.tool_calls) == (content, None)


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("body", "field", "cause"),
    [
        ({"tool_choice": named("walk")}, "tool_choice.function", "'walk'"),
        ({"tool_choice": "any"}, "tool_choice", "required"),
        ({"tools": [named("a"), named("a")]}, "tools[1]", "earlier tool"),
        ({"tools": [named("a b")]}, "tools[0].function.name", "spaces"),
        ({"tools": [named("a") | {"type": "fucntion"}]}, "tools[0].type", "function"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "ebnf", "together with regex"),
        ({"json_schema": '{"items":' * 101 + "{}" + "}" * 101}, "json_schema", "nested"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "schema": {"uniqueItems": True},
                    "strict": True,
                }
            },
            "response_format",
            "uniqueItems",
        ),
    ],
)
def test_a_bad_tool_or_grammar_is_named_before_a_stream_begins(server, body, field, cause):
    response = server.http.post(
        CHAT, json={"messages": HI, "tools": OFFERED, "stream": True} | body
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert cause in response.json()["error"]["message"]


def test_a_first_question_with_an_image_is_refused_in_each_clients_own_shape(server):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="no vision tower") as refusal:
        create(server, True, messages=[{"role": "user", "content": [image]}])
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="no vision tower"):
        complete(server, False, messages=[{"role": "user", "content": [{"type": "image_url"}]}])


@pytest.mark.parametrize(
    ("route", "given", "field"),
    [
        ("", {"stop_sequences": [1]}, "stop_sequences"),
        ("", {"tools": [{"name": "a b"}]}, "tools[0].name"),
        ("/count_tokens", {"tools": [{"name": "a b"}]}, "tools[0].name"),
        ("", {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "?"}}, "tool_choice.name"),
        ("", {"output_config": {"format": {"schema": 1}}}, "output_config.format.schema"),
        ("", {"output_config": {"format": {"schema": {"type": "?"}}}}, "output_config.format"),
    ],
)
def test_a_refusal_names_anthropics_own_field(server, route, given, field):
    response = server.http.post(f"/v1/messages{route}", json={"messages": HI, **given})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{field}: ")


def test_a_failure_in_anthropics_stream_is_an_error_event(server):
    say(server, "abc", 1, ending="error")
    with pytest.raises(anthropic.APIStatusError, match="why"):
        create(server, True)


def test_the_key_guards_all_but_the_probes_and_is_never_shown(server):
    for header in b"", b"Bearer wrong", b"Basic " + KEY.encode(), "Bearer é".encode():
        for route in "/v1/models", "/server_info", "/flush_cache", "/start_profile", "/healthy":
            assert server.http.get(route, headers={"Authorization": header}).status_code == 401
    for route in "/health", "/ready":
        assert server.http.get(route, headers={"Authorization": ""}).status_code == 200
    with pytest.raises(anthropic.AuthenticationError):
        server.anthropic.with_options(api_key="wrong").messages.count_tokens(model="m", messages=HI)
    info = server.http.get("/server_info")
    assert info.json()["api_key"] == "[hidden]" and KEY not in info.text


def test_text_goes_to_tokens_and_back(server):
    texts = ["é🙂", "", "a<|im_end|>"]
    reply = server.post("/v1/tokenize", prompt=texts)
    assert reply["count"] == [6, 0, 2]
    back = server.post("/v1/detokenize", tokens=reply["tokens"], skip_special_tokens=False)
    assert back["text"] == texts
    assert server.post("/detokenize", tokens=reply["tokens"][2]) == {"text": "a"}
    assert server.http.post("/v1/detokenize", json={"tokens": [10**6]}).status_code == 400
    say(server, "x")
    usage = server.post(CHAT, messages=HI, tools=OFFERED)["usage"]
    assert (
        server.post("/v1/tokenize", messages=HI, tools=OFFERED)["count"] == usage["prompt_tokens"]
    )


def test_loads_count_running_and_waiting_tokens(server):
    server.tell(StepOutputs(load=Load(running=2, queued=3, used_tokens=128, queued_tokens=50)))
    server.settle()
    assert server.http.get("/v1/loads?include=core").json()["aggregate"]["total_tokens"] == 178
    older = {"dp_rank": 0, "num_reqs": 5, "num_waiting_reqs": 3, "num_tokens": 178}
    assert server.http.get("/get_load").json() == [older]


def mutated(rng, value, junk):
    """A copy with one member, at any depth, replaced."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.12:
        return rng.choice(junk)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutated(rng, value[key], junk)
    return copy


def test_no_mangled_tool_or_block_gets_a_server_error(server):
    say(server, REPLY)
    rng = random.Random(0)
    junk = [None, True, -1, 1.5, "", "(", "\ud800", [], [[]], {}, {"$ref": "#"}, {"type": {}}]
    junk += [{"$ref": "#/properties/x"}, {"anyOf": []}, {"enum": []}, {"type": ["string", 1]}]
    use = {"type": "tool_use", "id": "1", "name": "run", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}]}
    history = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    bodies = {
        CHAT: {"tools": OFFERED[:1], "tool_choice": named("run")},
        MESSAGES: {"messages": history, "tools": TOOLS[:1], "tool_choice": {"type": "any"}},
    }
    statuses = set()
    for _ in range(200):
        for route, body in bodies.items():
            key = rng.choice([*body, "tools"])
            text = json.dumps({"messages": HI} | body | {key: mutated(rng, body[key], junk)})
            statuses.add(server.http.post(route, content=text).status_code)
            assert statuses <= {200, 400}, text
    assert statuses == {200, 400}
