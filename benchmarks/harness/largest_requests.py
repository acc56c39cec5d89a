"""The largest request of each kind that the server accepts, and some that it must refuse."""

import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple

CONTEXT = 262144
CHAT = "/v1/chat/completions"
# It shows GLM's syntax for tool calls, so the server enforces strict tools in that.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}{# <arg_key> #}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
)
_WORDS = ["the", "file", "reads", "from", "a", "folder", "and", "returns", "its", "first", "line"]


class Case(NamedTuple):
    route: str
    bodies: list[Any]  # sent all at once
    status: int = 200
    leaves_after: float | None = None  # seconds, for clients that do not wait for their replies


def words(characters: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=characters // 4))[:characters]


def tools(count: int) -> list[dict[str, Any]]:
    """Strict tools of four arguments each."""
    kinds = "string", "integer", "boolean", "string"
    return [
        {
            "type": "function",
            "function": {
                "name": f"tool_{at}",
                "description": words(40, at),
                "strict": True,
                "parameters": {
                    "type": "object",
                    "properties": {f"{kind}{n}": {"type": kind} for n, kind in enumerate(kinds)},
                    "required": ["string0"],
                },
            },
        }
        for at in range(count)
    ]


def chat(text: str = "Hello", **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], **fields}


def _generate(params: dict[str, Any] | None = None, **fields: Any) -> Case:
    return Case(
        "/generate", [{"sampling_params": {"max_new_tokens": 1, **(params or {})}, **fields}]
    )


def _chained_rules(name: str) -> str:
    links = "".join(f'{name}{at} ::= "a" {name}{at + 1}\n' for at in range(30000))
    return f'root ::= {name}0\n{links}{name}30000 ::= "a"'


_SCORED = {"return_logprob": True, "logprob_start_len": 0}
_LONG_STOPS = [json.dumps(at).rjust(1024, "#") for at in range(64)]

CASES: dict[str, Callable[[], Case]] = {
    "prompt tokens": lambda: _generate({"n": 128}, input_ids=[7] * (CONTEXT - 1)),
    "token ids": lambda: _generate(input_ids=[[100 + at] * 258000 for at in range(32)]),
    "text": lambda: _generate(text=[words(8100, at) for at in range(4096)]),
    "messages": lambda: Case(
        CHAT, [{"messages": [{"role": "user", "content": words(50)}] * 16384, "max_tokens": 1}]
    ),
    "tools": lambda: Case(CHAT, [chat(tools=tools(1024), max_tokens=200, n=128)]),
    "stops and biases": lambda: _generate(
        {"n": 128, "max_new_tokens": 20, "stop": _LONG_STOPS}
        | {"logit_bias": dict.fromkeys(range(1024), 1)},
        text=["Hello"] * 32,
    ),
    "prompt logprobs": lambda: _generate(
        input_ids=[[100 + at] * 129000 for at in range(4)], top_logprobs_num=64, **_SCORED
    ),
    "output logprobs": lambda: Case(CHAT, [chat(n=128, max_tokens=4000, top_logprobs=64)]),
    "scored stream": lambda: _generate(
        {"max_new_tokens": 500}, input_ids=[7] * 2000, top_logprobs_num=64, stream=True, **_SCORED
    ),
    "tokenize": lambda: Case("/tokenize", [{"prompt": ["1 " * 2**20] * 4}] * 2),
    "detokenize": lambda: Case("/detokenize", [{"tokens": [300] * (2**23 - 8)}] * 2),
    "vast regex": lambda: Case(CHAT, [chat(regex="((a{1000}){1000}){1000}", n=32)], 400),
    "later vast regex": lambda: Case(CHAT, [chat(regex="[xy]((a{1000}){1000}){1000}", n=32)], 400),
    "abandoned grammars": lambda: Case(
        CHAT, [chat(ebnf=_chained_rules(name)) for name in "abcdef"], leaves_after=3
    ),
}
