"""Reads the conversations of a ShareGPT, JSON Lines or plain text file."""

import functools
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from redline.lab.errors import FileError
from redline.lab.io.json_lines import (
    MAX_NESTING,
    Entry,
    file_version,
    nesting,
    parse_entries,
    read_text,
)

Message = dict[str, Any]

_PROMPT_KEYS = ("prompt", "text", "question", "instruction", "input")
_REPLY_KEYS = ("completion", "output", "response", "answer")
_LENGTH_KEYS = (
    *("max_completion_tokens", "max_tokens", "max_new_tokens"),
    *("output_len", "output_length", "output_tokens"),
)
_JSON = re.compile(r'\s*(?:\[\s*[{"]|\{\s*"|".*"\s*$)', re.MULTILINE)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    "human": "user",
    "function_call": "assistant",
    "observation": "tool",
}
# These are the fields of an OpenAI request that are sent on. A row's other keys are taken to be the
# dataset's own metadata, and are dropped.
_NUMBERS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "top_logprobs"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
)
_PASSED_ON = _NUMBERS | {
    *("stop", "logit_bias", "ignore_eos", "logprobs", "response_format", "reasoning_effort"),
    *("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"),
}
_MAX_LENGTH = 2**24


class Exchange(NamedTuple):
    """One turn of a conversation in the file."""

    messages: list[Message]  # all messages since the previous reply
    reply: str | None  # the file's own reply, whose length becomes max_tokens


class Sample(NamedTuple):
    """One row of the file."""

    exchanges: list[Exchange]
    is_request: bool  # the row is an OpenAI request, so its earlier replies are sent as history
    max_tokens: int | None
    fields: dict[str, Any]

    def as_one_exchange(self) -> Exchange:
        messages = []
        for exchange in self.exchanges[:-1]:
            messages += [*exchange.messages, {"role": "assistant", "content": exchange.reply}]
        return Exchange(messages + self.exchanges[-1].messages, self.exchanges[-1].reply)


class Dataset(NamedTuple):
    samples: list[Sample]
    warnings: list[str]


def read_dataset(name: str) -> Dataset:
    """Reads the file, or returns the last result if it is unchanged, as in a sweep."""
    path = Path(os.path.expanduser(name))
    return _read(path, file_version(path))


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        parts = [part.get("text") for part in content if isinstance(part, dict)]
        return "".join(part for part in parts if isinstance(part, str))
    return content or ""


@functools.lru_cache(maxsize=1)
def _read(path: Path, version: object) -> Dataset:
    text = read_text(path)
    if path.suffix.lower() == ".txt" and not _JSON.match(text):  # a prompt on each line
        lines = enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1)
        entries, warnings = [Entry(*line) for line in lines if line[1]], list[str]()
    else:
        entries, warnings = parse_entries(text, str(path))
    samples = []
    for line, row in entries:
        try:
            sample = _sample(row)
        except (ValueError, RecursionError) as error:
            raise FileError(f"{path}, line {line}: {error}") from None
        if sample.exchanges:
            samples.append(sample)
    if not samples:
        raise FileError(f"{path} holds no prompt" + "".join(f"; {each}" for each in warnings))
    if empty := len(entries) - len(samples):
        warnings.append(f"{path}: rows without a prompt were left out ({empty})")
    return Dataset(samples, warnings)


def _sample(row: Any) -> Sample:
    if isinstance(row, str):
        row = {"prompt": row}
    # OpenAI's batch format has the request under `body`.
    if isinstance(row, dict) and isinstance(row.get("body"), dict):
        row = row["body"]
    if not isinstance(row, dict):
        raise ValueError("a row must be an object or a string")
    length = _first(row, _LENGTH_KEYS)
    if isinstance(length, float | str) and str(length).removesuffix(".0").strip().isdecimal():
        length = int(float(length))
    if length is not None and (type(length) is not int or not 0 < length <= _MAX_LENGTH):
        raise ValueError(f"the output length must be from 1 to {_MAX_LENGTH:,}, not {length!r:.40}")

    turns = _first(row, ("messages", "conversations", "conversation"))
    if turns is None:
        turns = _plain_turns(row)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("a conversation must be a list of objects")
    is_request = row.get("messages") is not None
    fields = {name: row[name] for name in row if name in _PASSED_ON} if is_request else {}
    for name in _NUMBERS & fields.keys():
        value = fields[name]
        if value is not None and not (type(value) in (int, float) and abs(value) < math.inf):
            raise ValueError(f"{name} must be a number, not {value!r:.40}")
    messages = [_message(turn, index) for index, turn in enumerate(turns)]
    return Sample(_exchanges(messages, is_request), is_request, length, _sendable(fields))


def _plain_turns(row: dict[str, Any]) -> list[Message]:
    prompt, reply = _first(row, _PROMPT_KEYS), _first(row, _REPLY_KEYS)
    if not isinstance(prompt, str):
        if row.keys() & {"requests", "hash_ids", "input_length"}:
            raise ValueError("this is a trace, which has no text; use --dataset-name agentic")
        found = ", ".join(map(repr, list(row)[:8])) or "no key"
        raise ValueError(f"a row needs conversations, messages or a prompt of text; it has {found}")
    if row.get("instruction") == prompt and row.get("input"):  # Alpaca splits a prompt in two
        prompt = f"{prompt}\n\n{row['input']}"
    answer = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else []
    return [{"role": "user", "content": prompt}, *answer]


def _message(turn: dict[str, Any], index: int) -> Message:
    role = _first(turn, ("role", "from")) or ("assistant" if index % 2 else "user")
    content = _first(turn, ("content", "value"))
    if not isinstance(role, str) or not isinstance(content, str | list | None):
        raise ValueError("a message needs a role and content of text")
    if content is None and not {"content", "value", "tool_calls"} & turn.keys():
        raise ValueError("a message needs content or a value")
    calls = {name: turn[name] for name in turn if name in ("name", "tool_calls", "tool_call_id")}
    if (known := _ROLES.get(role.strip().lower())) is None:
        raise ValueError(f"the role {role!r:.40} is not system, user, assistant or tool")
    return _sendable({"role": known, "content": content, **calls})


def _exchanges(messages: list[Message], is_request: bool) -> list[Exchange]:
    """Cuts a conversation into turns, each of which ends at an assistant's reply in words."""
    exchanges = []
    pending: list[Message] = []
    for message in messages:
        is_reply = message["role"] == "assistant" and not message.get("tool_calls")
        if is_reply and _has_prompt(pending):
            exchanges.append(Exchange(pending, text_of(message)))
            pending = []
        # ShareGPT splits long conversations, so some begin with a reply.
        elif message["role"] != "assistant" or is_request:
            pending.append(message)
    if _has_prompt(pending):
        exchanges.append(Exchange(pending, None))
    return exchanges


def _has_prompt(messages: list[Message]) -> bool:
    return any(each["role"] != "system" and text_of(each).strip() for each in messages)


def _first(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def _sendable(value: dict[str, Any]) -> dict[str, Any]:
    """Replaces lone surrogates, which scraped text often holds and UTF-8 cannot encode."""
    if all(isinstance(item, str) and item.isascii() for item in value.values()):
        return value
    if nesting(value) > MAX_NESTING:
        raise ValueError(f"nested more than {MAX_NESTING} deep")
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
