"""Turns OpenAI's messages into those that chat templates expect."""

from collections.abc import Sequence
from typing import Any

from redline.api.json_text import parse_json
from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.spec.errors import RequestError
from redline.text.chat_template import Message

MAX_MESSAGES = 16384  # also of the parts and of the tool calls in one message
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


def read_messages(value: Any, more_roles: Sequence[str] = ()) -> list[Message]:
    """Content becomes one string, tool arguments an object, and null fields are dropped."""
    listed = fields.sequence("messages", value, MAX_MESSAGES)
    if not listed:
        raise RequestError("messages", "is empty")
    roles = tuple(dict.fromkeys([*_ROLES, *more_roles]))
    return [_message(Fields(entry, f"messages[{at}]"), roles) for at, entry in enumerate(listed)]


def _message(given: Fields, roles: Sequence[str]) -> Message:
    if given.get("role") not in roles:
        raise fields.mismatch(given.path("role"), f"one of {', '.join(roles)}", given.get("role"))
    if "content" not in given.values and given.get("role") != "assistant":
        raise RequestError(given.path("content"), "is missing")
    message = {name: value for name, value in given.values.items() if value is not None}
    message["content"] = _content(given.path("content"), given.get("content"))
    field = given.path("tool_calls")
    if calls := fields.sequence(field, message.pop("tool_calls", []), MAX_MESSAGES):
        message["tool_calls"] = [
            _tool_call(Fields(call, f"{field}[{at}]")) for at, call in enumerate(calls)
        ]
    return message


def _content(field: str, value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, list):
        return fields.string(field, value)
    parts = fields.sequence(field, value, MAX_MESSAGES)
    return "".join(_part_text(f"{field}[{at}]", part) for at, part in enumerate(parts))


def _part_text(field: str, value: Any) -> str:
    if isinstance(value, str):
        return fields.string(field, value)
    part = Fields(value, field)
    kind = part.string("type", "text")
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise RequestError(field, f"only text is supported, not {kind[:40]!r}")
    name = "refusal" if kind == "refusal" else "text"
    return fields.string(part.path(name), part.get(name))


def _tool_call(call: Fields) -> dict[str, Any]:
    function = call.object("function")
    fields.string(function.path("name"), function.get("name"))
    field, arguments = function.path("arguments"), function.get("arguments")
    if isinstance(arguments, str):
        arguments = parse_json(arguments.strip().encode(errors="surrogatepass") or b"null", field)
    if not isinstance(arguments, dict | None):
        raise fields.mismatch(field, "a JSON object", arguments)
    return {**call.values, "function": {**function.values, "arguments": arguments or {}}}
