"""`redline chat`: talk to any OpenAI-style server in the terminal."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import httpx

from redline.cli.parser import CommandParser
from redline.lab.client.reply import error_message
from redline.lab.client.sse import data_fields
from redline.lab.client.target import Target
from redline.lab.errors import UnreachableError
from redline.lab.io.redaction import printable, redact_text
from redline.lab.io.tables import encodable
from redline.spec.errors import RedlineError

_CONNECT_SECONDS = 5
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class _RefusedError(RedlineError):
    """The server answered, but with an error."""


def _parser() -> CommandParser:
    parser = CommandParser(
        "chat",
        "Talk to a server. Each line is a message; /clear forgets the conversation, "
        "Ctrl-C stops a reply, and /exit or Ctrl-D leaves.",
        has_json=False,
    )
    add = parser.add_argument
    add("url", nargs="?", default="127.0.0.1:30000", metavar="URL", help="default: %(default)s")
    add("--model", metavar="NAME", help="default: the first of /v1/models")
    add("--system", metavar="TEXT", help="a system message")
    add("--temperature", type=float, metavar="T")
    add("--max-tokens", type=int, metavar="N", help="in one reply")
    add("--api-key", metavar="KEY", help="default: OPENAI_API_KEY")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    key = {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    target = Target(args.url, headers=key)
    timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)
    with httpx.Client(
        base_url=target.base_url, headers=target.request_headers, timeout=timeout, trust_env=False
    ) as client:
        try:
            return _run_conversation(client, args, target)
        except httpx.HTTPError as error:
            cause = redact_text(str(error) or type(error).__name__, target.secrets)
            raise UnreachableError(f"no answer from {target.base_url}: {cause}") from None


def _run_conversation(client: httpx.Client, args: argparse.Namespace, target: Target) -> int:
    model = args.model or _first_model(client, target)
    options = {"model": model, "temperature": args.temperature, "max_tokens": args.max_tokens}
    options = {name: value for name, value in options.items() if value is not None}
    opening = [{"role": "system", "content": args.system}] if args.system else []
    messages, status = list(opening), 0
    _note(f"{model} at {target.base_url}. /clear starts over, /exit leaves.")
    for line in _lines():
        if line == "/clear":
            messages = list(opening)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = _answer(client, options | {"messages": asked}, target)
            messages = [*asked, {"role": "assistant", "content": answer}]
        except _RefusedError as error:
            _note(str(error))
            status = 0 if sys.stdin.isatty() else 1
    return status


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
    with contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _first_model(client: httpx.Client, target: Target) -> str:
    response = client.get("/v1/models", timeout=_CONNECT_SECONDS)
    if response.is_error:
        raise UnreachableError(_refusal(response.content, target, response.status_code))
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise UnreachableError(f"{target.base_url} lists no model; give --model") from None


def _answer(client: httpx.Client, body: dict[str, Any], target: Target) -> str:
    """Prints the reply as it streams, and then its speed.

    After Ctrl-C it returns the part so far.
    """
    usage: dict[str, Any] = {}
    content, times, thinking = [], [], False
    start = time.perf_counter()
    try:
        for delta, counted in _events(client, body, target):
            usage = counted or usage
            thought = delta.get("reasoning_content") or delta.get("reasoning")  # vLLM's key
            said = delta.get("content")
            if thought:
                _show(str(thought), dim=True)
            if said:
                _show("\n\n" * thinking + str(said))
                content.append(str(said))
            if thought or said:
                times.append(time.perf_counter())
                thinking = not said
    except KeyboardInterrupt:
        usage = {}
    finally:
        if times:
            print(flush=True)
    if times:
        _note(_speed(usage, times, start))
    return "".join(content)


def _events(
    client: httpx.Client, body: dict[str, Any], target: Target
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Sends the chat request, and yields each event's delta and usage."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    with client.stream(
        "POST", "/v1/chat/completions", content=json.dumps(body), headers=headers
    ) as reply:
        if reply.is_error:
            raise _RefusedError(_refusal(reply.read(), target, reply.status_code))
        pending = bytearray()
        for chunk in reply.iter_bytes():
            for data in data_fields(pending, chunk):
                if data != b"[DONE]":
                    yield _event(data, target)


def _event(data: bytes, target: Target) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        event = json.loads(data.decode(errors="replace"))
        choice = (event["choices"] or [{}])[0]
        return dict(choice.get("delta") or {}), dict(event.get("usage") or {})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _RefusedError(_refusal(data, target)) from None


def _refusal(body: bytes, target: Target, status: int | None = None) -> str:
    said = redact_text(error_message(body), target.secrets)
    return f"the server says {status}: {said}" if status else f"the server says: {said}"


def _speed(usage: dict[str, Any], times: list[float], start: float) -> str:
    tokens = usage.get("completion_tokens")
    count, unit = (tokens, "tokens") if isinstance(tokens, int) else (len(times), "chunks")
    figures = [f"{count} {unit}", f"first after {times[0] - start:.2f} s"]
    if times[-1] > times[0]:
        figures.insert(1, f"{(count - 1) / (times[-1] - times[0]):.1f} {unit}/s")
    return ", ".join(figures)


def _show(text: str, *, dim: bool = False) -> None:
    """Prints the model's text with control codes escaped, so that it cannot drive the terminal."""
    safe = "".join(each if each in "\n\t" else printable(each) for each in text)
    safe = encodable(safe)
    print(_DIM + safe + _PLAIN if dim and sys.stdout.isatty() else safe, end="", flush=True)


def _note(text: str) -> None:
    line = f"[{printable(text)}]"
    print(_DIM + line + _PLAIN if sys.stderr.isatty() else line, file=sys.stderr, flush=True)
