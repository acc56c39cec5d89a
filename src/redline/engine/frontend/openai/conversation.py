"""Turns OpenAI's messages into those that chat templates expect."""

from typing import Any

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.json_text import parse_json
from redline.spec.errors import RequestError
from redline.text.template_traits import Message, Traits

MAX_MESSAGES = 16384  # also the limit on the parts, and on the tool calls, of one message
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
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


def read_messages(value: Any, traits: Traits) -> list[Message]:
    """Gives every message the same form, and drops its null fields.

    Content becomes one string, reasoning goes to `reasoning_content`, and tool arguments become an
    object. The older `function` role and `function_call` become `tool` and `tool_calls`.
    """
    listed = fields.sequence("messages", value, MAX_MESSAGES)
    if not listed:
        raise RequestError("messages", "is empty")
    return [_message(Fields(entry, f"messages[{at}]"), traits) for at, entry in enumerate(listed)]


def tool_reference(part: Fields) -> str:
    """Elsewhere this part loads a deferred tool. Here every tool is in the prompt already."""
    return f"The tool {part.string(part.spelling('tool_name', 'name'))} is available."


def _message(given: Fields, traits: Traits) -> Message:
    role = given.get("role")
    if role not in _ROLES and role not in traits.roles:
        roles = ", ".join(dict.fromkeys([*_ROLES, *traits.roles]))
        raise fields.mismatch(given.path("role"), f"one of {roles}", role)
    if "content" not in given.values and role != "assistant":
        raise RequestError(given.path("content"), "is missing")
    if not traits.tasks:
        given.refuse({"task": "a task, on this model,"})
    read = (*_REASONING_KEYS, "refusal", "function_call", "tool_calls")
    message = {k: v for k, v in given.values.items() if v is not None and k not in read}
    texts, thoughts = _parts(given.path("content"), given.get("content"))
    if (refusal := given.string("refusal")) and refusal not in texts:
        texts.append(refusal)
    message["role"] = "tool" if role == "function" else role
    message["content"] = traits.part_separator.join(texts)
    if role != "assistant":
        if thoughts:
            raise RequestError(given.path("content"), "only the assistant's may hold reasoning")
        return message
    spelled = [key for key in _REASONING_KEYS if given.get(key) is not None]
    if spelled or thoughts:
        found = (_reasoning(given.path(key), given.get(key)) for key in spelled)
        message["reasoning_content"] = next(filter(None, found), "".join(thoughts))
    if calls := _tool_calls(given):
        message["tool_calls"] = calls
    return message


def _parts(field: str, content: Any) -> tuple[list[str], list[str]]:
    """Returns the texts in a message's content, and the reasoning in it."""
    if not isinstance(content, list):
        return [] if content is None else [fields.string(field, content)], []
    texts, thoughts = [], []
    for at, entry in enumerate(fields.sequence(field, content, MAX_MESSAGES)):
        path = f"{field}[{at}]"
        part = Fields({"text": entry} if isinstance(entry, str) else entry, path)
        kind = part.string("type", "text")
        if kind in _REASONING_PARTS:
            thoughts.append(_reasoning(path, entry))
        elif kind in _TEXT_PARTS:
            name = "refusal" if kind == "refusal" else "text"
            texts.append(fields.string(part.path(name), part.get(name)))
        elif kind == "tool_reference":
            texts.append(tool_reference(part))
        else:
            raise RequestError(path, f"only text is supported, not {kind[:40]!r}")
    return texts, thoughts


def _reasoning(field: str, value: Any, depth: int = 4) -> str:
    """Reads a string, an object that holds one, or a list of those. Encrypted ones have no text."""
    if depth and isinstance(value, list):
        entries = enumerate(fields.sequence(field, value, MAX_MESSAGES))
        return "".join(_reasoning(f"{field}[{at}]", entry, depth - 1) for at, entry in entries)
    if depth and isinstance(value, dict):
        name = Fields(value).spelling("thinking", "text", "reasoning", "content", "summary")
        return _reasoning(f"{field}.{name}", value.get(name) or "", depth - 1)
    return fields.string(field, value)


def _tool_calls(message: Fields) -> list[dict[str, Any]]:
    field, listed = message.path("tool_calls"), message.get("tool_calls")
    entries = [] if listed is None else fields.sequence(field, listed, MAX_MESSAGES)
    calls = [Fields(entry, f"{field}[{at}]") for at, entry in enumerate(entries)]
    if not calls and message.get("function_call") is not None:
        return [{"type": "function", "function": _function(message.object("function_call"))}]
    return [{**call.values, "function": _function(call.object("function"))} for call in calls]


def _function(given: Fields) -> dict[str, Any]:
    fields.string(given.path("name"), given.get("name"))
    field, arguments = given.path("arguments"), given.get("arguments")
    if isinstance(arguments, str):
        arguments = _arguments(fields.string(field, arguments))
    if not isinstance(arguments, dict | None):
        raise fields.mismatch(field, "a JSON object", arguments)
    return {**given.values, "arguments": arguments or {}}


def _arguments(text: str) -> dict[str, Any] | None:
    """Text that is not a JSON object, such as a call that was cut short, is shown as it is.

    A refusal would repeat at every later turn, and so end the conversation.
    """
    try:
        value = parse_json(text.strip().encode() or b"null")
    except RequestError:
        value = text
    return value if isinstance(value, dict | None) else {"arguments": text}
