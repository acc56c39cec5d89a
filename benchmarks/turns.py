"""Measures what one more turn of a long conversation costs the front end.

    python -m benchmarks.turns [--tokenizer MODEL] [--chat-template FILE ...] [--context 100000]

A coding agent with 20 tools sends its whole history at each turn, to a real server with a simulated
device. A turn adds the assistant's reasoning and tool call, and the call's result. The texts are
slices of Python's standard library. A figure is the CPU time of the whole HTTP process, from before
the request until after its one-token reply. The first request finds nothing cached.
"""

import argparse
import json
import random
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.harness.servers import serving
from benchmarks.harness.shapes import DEEPSEEK, write_config

Json = dict[str, Any]

_CONFIG = {
    "model_type": "llama",
    "vocab_size": 262144,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 2,
}
_TOOLS, _PARAMETERS = 20, 4
_USER_EVERY = 25  # turns


class Agent:
    """One conversation, which it can word for each route. A turn has about `characters`."""

    def __init__(self, characters: int) -> None:
        library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self._source = "".join(path.read_text(errors="replace") for path in library)
        self._rng, self._characters = random.Random(0), characters
        self._system, self._task = self._text(12_000), self._text(1000)
        self._tools = [self._tool(at) for at in range(_TOOLS)]
        self.turns: list[Json] = []

    def add_turn(self) -> None:
        at, size = len(self.turns), self._characters
        arguments = {"p0": self._text(40), "p1": self._text(size // 10), "p2": at}
        self.turns.append(
            {
                "thought": self._text(size // 10),
                "said": self._text(size // 40),
                "call": {"id": f"call_{at}", "name": f"tool_{at % _TOOLS}", "input": arguments},
                # One character outside Latin-1 makes Python store the whole prompt more widely.
                "result": f"\N{CHECK MARK} {self._text(size * 3 // 4)}",
                "user": self._text(200) if at % _USER_EVERY == _USER_EVERY - 1 else "",
            }
        )

    def chat(self) -> Json:
        messages: list[Json] = [{"role": "system", "content": self._system}]
        messages.append({"role": "user", "content": self._task})
        for turn in self.turns:
            call = turn["call"]
            function = {"name": call["name"], "arguments": json.dumps(call["input"])}
            calls = [{"id": call["id"], "type": "function", "function": function}]
            said = {"content": turn["said"], "reasoning_content": turn["thought"]}
            messages.append({"role": "assistant", **said, "tool_calls": calls})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": turn["result"]})
            messages += [{"role": "user", "content": turn["user"]}] * bool(turn["user"])
        tools = [{"type": "function", "function": tool} for tool in self._tools]
        return {"messages": messages, "tools": tools, "max_tokens": 1, "stream": True}

    def anthropic(self) -> Json:
        messages: list[Json] = [{"role": "user", "content": self._task}]
        for turn in self.turns:
            call = turn["call"]
            said = [{"type": "thinking", "thinking": turn["thought"], "signature": ""}]
            said += [{"type": "text", "text": turn["said"]}, {"type": "tool_use", **call}]
            heard = [{"type": "tool_result", "tool_use_id": call["id"], "content": turn["result"]}]
            heard += [{"type": "text", "text": turn["user"]}] * bool(turn["user"])
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": heard}]
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in self._tools
        ]
        body = {"system": self._system, "messages": messages, "tools": tools}
        return body | {"max_tokens": 1, "stream": True}

    def responses(self) -> Json:
        items: list[Json] = [{"role": "user", "content": self._task}]
        for turn in self.turns:
            call, thought = turn["call"], {"type": "reasoning_text", "text": turn["thought"]}
            named = {"call_id": call["id"], "name": call["name"]}
            items += [
                {"type": "reasoning", "summary": [], "content": [thought]},
                {"role": "assistant", "content": turn["said"]},
                {"type": "function_call", **named, "arguments": json.dumps(call["input"])},
                {"type": "function_call_output", "call_id": call["id"], "output": turn["result"]},
            ]
            items += [{"role": "user", "content": turn["user"]}] * bool(turn["user"])
        tools = [{"type": "function", **tool} for tool in self._tools]
        body = {"instructions": self._system, "input": items, "tools": tools}
        return body | {"max_output_tokens": 1, "stream": True}

    def _text(self, characters: int) -> str:
        start = self._rng.randrange(len(self._source) - characters)
        return self._source[start : start + characters]

    def _tool(self, at: int) -> Json:
        properties = {
            f"p{n}": {"type": "integer" if n == 2 else "string", "description": self._text(150)}
            for n in range(_PARAMETERS)
        }
        parameters = {"type": "object", "properties": properties, "required": ["p0"]}
        return {"name": f"tool_{at}", "description": self._text(1000), "parameters": parameters}


def _post(client: httpx.Client, route: str, body: Json) -> httpx.Response:
    response = client.post(route, json=body)
    if not response.is_success:
        raise SystemExit(f"{route} answered {response.status_code}: {response.text}")
    return response


def _prompt(client: httpx.Client, agent: Agent) -> list[int]:
    body = agent.chat()
    return _post(client, "/tokenize", {key: body[key] for key in ("messages", "tools")}).json()[
        "tokens"
    ]


def _generate(client: httpx.Client, agent: Agent) -> Json:
    asked = {"tokens": _prompt(client, agent), "skip_special_tokens": False}
    text = _post(client, "/detokenize", asked).json()["text"]
    return {"text": text, "sampling_params": {"max_new_tokens": 1}, "stream": True}


def measure(client: httpx.Client, options: argparse.Namespace) -> Iterator[str]:
    """Yields the cells of one row."""
    [server] = [each for each in psutil.Process().children() if "--port" in each.cmdline()]
    agent = Agent(options.characters)
    while (context := len(_prompt(client, agent))) < options.context:
        for _ in range(max((options.context - context) // options.characters, 1)):
            agent.add_turn()
    yield f"{context:,}"
    yield str(len(agent.chat()["messages"]))
    wordings: dict[str, Callable[[], Json]] = {
        "/v1/chat/completions": agent.chat,
        "/v1/messages": agent.anthropic,
        "/v1/responses": agent.responses,
        "/generate": lambda: _generate(client, agent),
    }
    bodies: dict[str, list[Json]] = {route: [] for route in wordings}
    for turn in range(options.turns + 1):
        if turn:
            agent.add_turn()
        for route, word in wordings.items():
            bodies[route].append(word())
    yield f"{(len(_prompt(client, agent)) - context) / options.turns:.0f}"

    def milliseconds(route: str, some: list[Json]) -> float:
        before = sum(server.cpu_times()[:2])
        for body in some:
            _post(client, route, body | {"cache_salt": route})
        return 1000 * (sum(server.cpu_times()[:2]) - before) / len(some)

    for route, (first, *later) in bodies.items():
        cold = milliseconds(route, [first])
        yield f"{milliseconds(route, later):.1f} ({cold:.0f})"


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    arguments.add_argument("--tokenizer", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    arguments.add_argument("--chat-template", nargs="+", default=[""], metavar="FILE")
    arguments.add_argument("--deepseek", action="store_true", help="use DeepSeek-V4's encoder")
    arguments.add_argument("--context", type=int, default=100_000, help="tokens at the start")
    arguments.add_argument("--characters", type=int, default=2600, help="in each turn")
    arguments.add_argument("--turns", type=int, default=20, help="that are timed")
    arguments.add_argument("--flags", default="", help="more flags for the server")
    options = arguments.parse_args()

    routes = "Chat, ms | Messages, ms | Responses, ms | Generate, ms"
    print(f"| Template | Context | Messages | New tokens | {routes} |")
    print("|---" * 8 + "|")
    context = {"max_position_embeddings": 2 * options.context + options.turns * options.characters}
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "config.json").write_text(json.dumps(_CONFIG | context))
        if options.deepseek:  # it has no template, and is known by its config
            write_config(Path(name), "fp8", DEEPSEEK, layers=1)
        for template in options.chat_template:
            flags = ["--device", "cpu", "--tokenizer-path", options.tokenizer]
            flags += ["--max-total-tokens", str(4 * context["max_position_embeddings"])]
            flags += ["--context-length", str(context["max_position_embeddings"])]
            flags += ["--log-level", "error"]
            flags += ["--chunked-prefill-size", "2048", *options.flags.split()]
            flags += ["--chat-template", template] * bool(template)
            module = "benchmarks.harness.simulated_server"
            with serving(module, Path(name), flags, tokenizer=True) as client:
                cells = " | ".join(measure(client, options))
            print(f"| {template or options.tokenizer} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
