"""Measures what one more turn of a long conversation costs the front end.

    python -m benchmarks.turns [--tokenizer MODEL] [--chat-template FILE ...] [--context 100000]

A coding agent with 20 tools sends its whole history at each turn, to a real server with a simulated
device. A turn adds the assistant's reasoning and tool call, and the call's result. The texts are
slices of Python's standard library. A figure is the CPU time of the whole HTTP process, from before
the request until after its one-token reply. The first request finds nothing cached.
"""

import argparse
import json
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks.harness.conversation import Conversation, Json
from benchmarks.harness.servers import serving
from benchmarks.harness.shapes import DEEPSEEK, write_config
from benchmarks.harness.simulated_server import SIMULATED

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
_TOOLS = 20


def _post(client: httpx.Client, route: str, body: Json) -> httpx.Response:
    response = client.post(route, json=body)
    if not response.is_success:
        raise SystemExit(f"{route} answered {response.status_code}: {response.text}")
    return response


def _prompt(client: httpx.Client, agent: Conversation) -> list[int]:
    return _post(client, "/tokenize", agent.chat()).json()["tokens"]


def _generate(client: httpx.Client, agent: Conversation) -> Json:
    asked = {"tokens": _prompt(client, agent), "skip_special_tokens": False}
    text = _post(client, "/detokenize", asked).json()["text"]
    return {"text": text, "sampling_params": {"max_new_tokens": 1}}


def measure(client: httpx.Client, options: argparse.Namespace) -> Iterator[str]:
    """Yields the cells of one row."""
    [server] = [each for each in psutil.Process().children() if "--port" in each.cmdline()]
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = "".join(path.read_text(errors="replace") for path in library)
    agent = Conversation(source, system=12_000, task=1000, tools=_TOOLS)
    while (context := len(_prompt(client, agent))) < options.context:
        for _ in range(max((options.context - context) // options.characters, 1)):
            agent.add_turn(options.characters)
    yield f"{context:,}"
    yield str(len(agent.chat()["messages"]))
    wordings: dict[str, Callable[[], Json]] = {
        "/v1/chat/completions": lambda: agent.chat() | {"max_tokens": 1},
        "/v1/messages": lambda: agent.anthropic() | {"max_tokens": 1},
        "/v1/responses": lambda: agent.responses() | {"max_output_tokens": 1},
        "/generate": lambda: _generate(client, agent),
    }
    bodies: dict[str, list[Json]] = {route: [] for route in wordings}
    for turn in range(options.turns + 1):
        if turn:
            agent.add_turn(options.characters)
        for route, word in wordings.items():
            bodies[route].append(word())
    yield f"{(len(_prompt(client, agent)) - context) / options.turns:.0f}"

    def milliseconds(route: str, some: list[Json]) -> float:
        before = sum(server.cpu_times()[:2])
        for body in some:
            _post(client, route, body | {"cache_salt": route, "stream": True})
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
            with serving(SIMULATED, Path(name), flags, tokenizer=True) as client:
                cells = " | ".join(measure(client, options))
            print(f"| {template or options.tokenizer} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
