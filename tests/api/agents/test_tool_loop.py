"""Real Granite as an agent, through OpenAI's and Anthropic's clients."""

import json

import jsonschema
import pytest

from tests.api.served import Served

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The name of the city"}},
    "required": ["city"],
}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city"}
OPENAI_TOOLS = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
DEGREES = {"Paris": 17, "Tokyo": 29}
# Its template leaves the first call out of the prompt, so it has to be told to make a second.
QUESTIONS = "What is the weather in Paris?", "Now call get_weather for Tokyo."


@pytest.fixture(scope="module")
def served(granite):
    with Served(granite, "--enable-cache-report", "--max-total-tokens", 4096) as served:
        yield served


def weather(arguments):
    return json.dumps(
        {"city": arguments["city"], "temperature_celsius": DEGREES[arguments["city"]]}
    )


def openai_turn(served, stream, messages, **more):
    """Adds the reply and any results. Returns its text, its calls and the cached tokens."""
    body = {"model": "m", "messages": messages, "tools": OPENAI_TOOLS, "temperature": 0, **more}
    chat = served.openai.chat.completions
    if stream:
        with chat.stream(stream_options={"include_usage": True}, max_tokens=80, **body) as events:
            reply = events.get_final_completion()
    else:
        reply = chat.create(max_tokens=80, **body)
    message = reply.choices[0].message
    messages.append(message.model_dump())
    calls = {call.id: json.loads(call.function.arguments) for call in message.tool_calls or ()}
    messages += [
        {"role": "tool", "tool_call_id": i, "content": weather(a)} for i, a in calls.items()
    ]
    return message.content, [*calls.values()], reply.usage.prompt_tokens_details.cached_tokens


def anthropic_turn(served, stream, messages):
    body = {"model": "m", "messages": messages, "tools": [TOOL | {"input_schema": SCHEMA}]}
    body |= {"max_tokens": 80, "extra_body": {"temperature": 0}}
    if stream:
        with served.anthropic.messages.stream(**body) as events:
            reply = events.get_final_message()
    else:
        reply = served.anthropic.messages.create(**body)
    messages.append({"role": "assistant", "content": reply.content})
    uses = [block for block in reply.content if block.type == "tool_use"]
    if uses:
        results = [
            {"type": "tool_result", "tool_use_id": u.id, "content": weather(u.input)} for u in uses
        ]
        messages.append({"role": "user", "content": results})
    text = "".join(block.text for block in reply.content if block.type == "text")
    return text, [use.input for use in uses], reply.usage.cache_read_input_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("turn", [openai_turn, anthropic_turn])
def test_granite_calls_a_tool_and_uses_its_result_twice(served, turn, stream):
    served.http.post("/flush_cache", params={"timeout": 10}).raise_for_status()
    messages, hits = [], []
    for (city, degrees), question in zip(DEGREES.items(), QUESTIONS, strict=True):
        messages.append({"role": "user", "content": question})
        asking, answering = turn(served, stream, messages), turn(served, stream, messages)
        assert not asking[0] and asking[1] == [{"city": city}]
        assert str(degrees) in answering[0] and not answering[1]
        hits += asking[2], answering[2]
    assert hits == sorted(hits) and hits[0] == 0 < hits[1] < hits[-1]


def test_a_call_can_be_forced_where_granite_would_only_talk(served):
    asked = [{"role": "user", "content": "Say hello to Paris."}]
    for choice in "required", {"type": "function", "function": {"name": "get_weather"}}:
        assert openai_turn(served, False, [*asked], tool_choice=choice)[1] == [{"city": "Paris"}]


def test_granite_follows_a_schema(served):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    asked = [{"role": "user", "content": "Name the capital of Japan, in JSON."}]
    reply = served.openai.chat.completions.create(
        model="m", messages=asked, response_format=wanted, temperature=0, max_tokens=60
    )
    value = json.loads(reply.choices[0].message.content)
    jsonschema.validate(value, SCHEMA)
    assert value["city"] == "Tokyo"
