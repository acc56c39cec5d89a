"""Real Granite through the Responses API: with OpenAI's client, openai-agents and pydantic-ai.

REDLINE_AGENTS_PYTHON names a Python that has the last two.
"""

import json
import re
import subprocess

import pydantic
import pytest

from tests.api.agents.test_tool_loop import DEGREES, QUESTIONS, SCHEMA, TOOL, weather
from tests.api.clients.test_other_clients import python_with
from tests.api.responses.checked import respond, without_ids
from tests.api.served import Served

pytestmark = pytest.mark.slow

TOOLS = [{"type": "function", **TOOL, "parameters": SCHEMA}]
PRELUDE = f'''
import asyncio

def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    print("called for", city)
    return f"It is 17 degrees Celsius in {{city}}."

question = {QUESTIONS[0]!r}
'''
PROGRAMS = {
    "openai-agents": """
from agents import Agent, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)
agent = Agent(name="Assistant", tools=[function_tool(get_weather)])

async def main():
    print("answer:", (await Runner.run(agent, question)).final_output)
    run = Runner.run_streamed(agent, question)
    async for _ in run.stream_events():
        pass
    print("answer:", run.final_output)
""",
    "pydantic-ai": """
from pydantic_ai import Agent

agent = Agent("openai:granite", tools=[get_weather])

async def main():
    print("answer:", (await agent.run(question)).output)
    async with agent.run_stream(question) as run:
        print("answer:", await run.get_output())
""",
}


@pytest.fixture(scope="module")
def served(granite):
    """The frameworks send no temperature, so the server's default keeps the answers steady."""
    greedy = "--preferred-sampling-params", '{"temperature": 0, "max_new_tokens": 100}'
    with Served(granite, "--max-total-tokens", 4096, *greedy) as served:
        yield served


def turn(served, stream, **body):
    if not stream:
        return served.openai.responses.create(model="m", tools=TOOLS, **body)
    with served.openai.responses.stream(model="m", tools=TOOLS, **body) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_granite_calls_a_tool_and_uses_its_result_twice(served, stream, by_id):
    served.http.post("/flush_cache", params={"timeout": 10}).raise_for_status()
    history, responses = [], []

    def send(item):
        history.append(item)
        state = {"previous_response_id": responses[-1].id} if by_id and responses else {}
        responses.append(turn(served, stream, input=[item] if by_id else history, **state))
        history.extend(responses[-1].output)
        return responses[-1]

    for (city, degrees), question in zip(DEGREES.items(), QUESTIONS, strict=True):
        [call] = send({"role": "user", "content": question}).output
        assert json.loads(call.arguments) == {"city": city}
        result = {"call_id": call.call_id, "output": weather({"city": city})}
        assert str(degrees) in send({"type": "function_call_output", **result}).output_text
    hits = [each.usage.input_tokens_details.cached_tokens for each in responses]
    assert hits == sorted(hits) and hits[0] == 0 < hits[1] < hits[-1]


@pytest.mark.parametrize("framework", PROGRAMS)
def test_an_agent_framework_completes_a_tool_loop_with_its_defaults(served, framework):
    program = f"{PRELUDE}{PROGRAMS[framework]}\nasyncio.run(main())"
    variables = {"OPENAI_BASE_URL": f"{served.url}/v1", "OPENAI_API_KEY": "none"}
    command = [python_with("AGENTS"), "-c", program]
    said = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True)
    assert re.fullmatch(r"(called for Paris\nanswer: .*17.*\n){2}", said.stdout), said.stdout


@pytest.mark.parametrize(
    ("syntax", "definition", "pattern"),
    [
        ("regex", r'^say "[A-Z][a-z]{2,8}"\n$', r'say "[A-Z][a-z]{2,8}"\n'),
        ("lark", 'start: "(" term "+" term ")"\nterm: /[0-9]{1,3}/ | start', r"\([0-9+()]+\)"),
    ],
)
def test_granite_writes_a_custom_tools_input_in_its_grammar(served, syntax, definition, pattern):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    body = {"tools": [{"type": "custom", "name": "run", "format": grammar}]}
    body |= {"input": "Add 12 and 30.", "tool_choice": {"type": "custom", "name": "run"}}
    whole, streamed = (respond(served.http, stream, **body)["output"] for stream in (False, True))
    assert without_ids(whole) == without_ids(streamed)
    assert re.fullmatch(pattern, whole[0]["input"]), whole


def test_granite_follows_a_schema_with_the_logprobs_of_chat(served):
    class Place(pydantic.BaseModel):
        city: str

    asked = [{"role": "user", "content": "Name the capital of Japan, in JSON."}]
    body = {"model": "m", "top_logprobs": 2}
    ours = served.openai.responses.parse(input=asked, text_format=Place, **body)
    chats = served.openai.chat.completions.parse(messages=asked, response_format=Place, **body)
    assert ours.output_parsed == Place(city="Tokyo")
    scored = ours.output[0].content[0].logprobs, chats.choices[0].logprobs.content[:-1]
    assert [each.to_dict() for each in scored[0]] == [each.to_dict() for each in scored[1]]


def test_a_prewarm_fills_the_prefix_cache(served):
    body = {"input": "Remember this. " * 60, "max_output_tokens": 1}
    warmed = respond(served.http, prompt_cache_options={"prewarm": True}, **body)["usage"]
    cached = respond(served.http, **body)["usage"]["input_tokens_details"]["cached_tokens"]
    assert warmed["output_tokens"] == 0 and cached > warmed["input_tokens"] - 64
