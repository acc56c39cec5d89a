"""Turns OpenAI's messages into those that chat templates expect."""

from contextlib import suppress
from typing import Any

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.json_text import parse_json
from redline.engine.frontend.openai.content import (
    REASONING_PARTS,
    Part,
    Pieces,
    as_text,
    joined,
    parts_in,
    reasoning_in,
    with_media,
)
from redline.engine.frontend.openai.media import ChatMedia
from redline.spec.errors import ContextLengthError, RequestError
from redline.text.template_traits import Message, Traits

MAX_MESSAGES = 16384
_ROLES = ("system", "developer", "user", "assistant", "tool")
# The names of OpenAI's older API, and those of Llama, Gemini and LangChain.
_OTHER_NAMES = {
    "function": "tool",
    "ipython": "tool",
    "model": "assistant",
    "ai": "assistant",
    "human": "user",
}
# Where clients send an earlier turn's reasoning. Many fill several with the same text, so only the
# first that has any is read.
_REASONING_KEYS = (
    "reasoning_content",
    "reasoning",
    "thinking",
    "reasoning_text",
    "reasoning_details",
    "thinking_blocks",
)
_READ_KEYS = frozenset((*_REASONING_KEYS, "refusal", "function_call", "tool_calls"))
# A history that another provider began may have its calls among the parts of the content.
_CALL_PARTS = ("tool_use", "tool_call", "function_call")


def read_messages(value: Any, traits: Traits, media: ChatMedia | None = None) -> list[Message]:
    """Gives every message the same form, and drops its null fields.

    Content becomes one string, reasoning goes to `reasoning_content`, and tool arguments become an
    object. The older `function` role and `function_call` become `tool` and `tool_calls`.
    """
    messages = [_message(each, traits) for each in listed_messages(value)]
    (media or ChatMedia()).flatten(messages)
    return messages


def listed_messages(value: Any) -> list[Fields]:
    if fields.is_list(value) and len(value) > MAX_MESSAGES:
        raise ContextLengthError("messages", f"{len(value)} messages > {MAX_MESSAGES} maximum")
    listed = fields.sequence("messages", value, MAX_MESSAGES)
    if not listed:
        raise RequestError("messages", "is empty")
    return [Fields(entry, f"messages[{at}]") for at, entry in enumerate(listed)]


def _message(given: Fields, traits: Traits) -> Message:
    role = _role(given, traits)
    if "content" not in given.values and role == "user":
        raise RequestError(given.path("content"), "is missing")
    if not traits.tasks:
        given.refuse({"task": "a task, on this model,"})
    message = {k: v for k, v in given.values.items() if v is not None and k not in _READ_KEYS}
    message["role"] = role
    if isinstance(content := given.get("content"), Pieces):  # another API has read it
        return message
    parts, separator = parts_in(content), traits.part_separator
    if role == "assistant":
        message |= _reasoning(given, parts) | _tool_calls(given, parts)
        parts = [part for part in parts if part["type"] not in (*REASONING_PARTS, *_CALL_PARTS)]
    content = with_media(parts, given.path("content"), separator)
    if (refusal := as_text(given.get("refusal"))) and refusal not in content:
        text = content if isinstance(content, str) else joined(content)
        content = as_text([text, refusal], separator)
    return message | {"content": content}


def _role(given: Fields, traits: Traits) -> str:
    name = given.get("role")
    role = _OTHER_NAMES.get(name.lower(), name.lower()) if isinstance(name, str) else ""
    if role not in _ROLES and role not in traits.roles:
        roles = ", ".join(dict.fromkeys([*_ROLES, *traits.roles]))
        raise fields.mismatch(given.path("role"), f"one of {roles}", name)
    return role


def _reasoning(message: Fields, parts: list[Part]) -> Message:
    found = [message.get(key) for key in _REASONING_KEYS if message.get(key) is not None]
    if thoughts := [part for part in parts if part["type"] in REASONING_PARTS]:
        found.append(thoughts)
    return {"reasoning_content": next(filter(None, map(reasoning_in, found)), "")} if found else {}


def _tool_calls(message: Fields, parts: list[Part]) -> Message:
    given = message.get("tool_calls") or message.get("function_call")
    given = given or [part for part in parts if part["type"] in _CALL_PARTS]
    calls = [_call(each) for each in (given if isinstance(given, list) else [given]) if each]
    return {"tool_calls": calls} if calls else {}


def _call(entry: Any) -> dict[str, Any]:
    """A call's name and arguments may stand in `function`, in `custom`, or in the call itself."""
    call = entry if isinstance(entry, dict) else {"arguments": entry}
    if isinstance(custom := call.get("custom"), dict):
        name, arguments = custom.get("name"), {"input": as_text(custom.get("input"))}
    else:
        function = call["function"] if isinstance(call.get("function"), dict) else call
        given = function.get(Fields(function).spelling("arguments", "input", "args"))
        name, arguments = function.get("name"), _arguments(given)
    kept = {key: call[key] for key in ("id", "namespace") if call.get(key) is not None}
    return {**kept, "type": "function", "function": {"name": as_text(name), "arguments": arguments}}


def _arguments(given: Any) -> dict[str, Any]:
    """What is not a JSON object, such as a call that was cut short, is shown as it is."""
    value = given
    if isinstance(given, str):
        with suppress(RequestError):
            value = parse_json(given.strip().encode() or b"null")
    if isinstance(value, dict | None):
        return value or {}
    return {"arguments": given}
