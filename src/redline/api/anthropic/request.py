"""Rewords a request to Anthropic's Messages API as one to OpenAI's chat."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from redline.engine.frontend import fields
from redline.engine.frontend.field_table import CHAT_OPTIONS, check_fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.conversation import MAX_MESSAGES, tool_reference
from redline.engine.frontend.openai.tool_choice import MAX_TOOLS
from redline.spec.errors import RequestError

_CLEAR_THINKING = "clear_thinking_"  # followed by the date of its version
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code opens its system prompt with a line that changes with each request, which would
# make every turn miss the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def as_chat(given: Fields) -> Fields:
    check_fields(given, "messages")
    body = {name: given.get(name) for name in CHAT_OPTIONS if given.get(name) is not None}
    body["messages"] = _conversation(given)
    body.setdefault(
        "continue_final_message", True
    )  # a last message of the assistant's is a prefill
    if (stops := given.get("stop_sequences")) is not None:
        body["stop"] = stops
    if (tools := given.get("tools")) is not None:
        listed = enumerate(fields.sequence("tools", tools, MAX_TOOLS))
        body["tools"] = [_tool(Fields(tool, f"tools[{at}]")) for at, tool in listed]
    body |= _tool_choice(given.object("tool_choice"))
    body["output_config"] = _output_config(given)
    if turns := _turns_that_keep_reasoning(given.object("context_management")):
        body.setdefault("preserve_thinking", True)
        _clear_reasoning(body["messages"], turns)
    return Fields(body)


def _output_config(given: Fields) -> Json:
    """`output_format` is the older place of the format. A system message may change the effort."""
    config = {"format": given.get("output_format")}
    holders = [given, *(Fields(m, f"messages[{at}]") for at, m in enumerate(given.get("messages")))]
    for holder in holders:
        config |= {k: v for k, v in holder.object("output_config").values.items() if v is not None}
    return config


def _turns_that_keep_reasoning(management: Fields) -> int | None:
    """Reads the one kind of context edit that is supported."""
    field, turns = management.path("edits"), None
    for at, entry in enumerate(fields.sequence(field, management.get("edits") or [], MAX_TOOLS)):
        edit = Fields(entry, f"{field}[{at}]")
        if not (kind := edit.string("type")).startswith(_CLEAR_THINKING):
            raise RequestError(edit.path("type"), f"the edit {kind[:40]!r} is not supported")
        everything = edit.get("keep") in ("all", {"type": "all"})
        turns = MAX_MESSAGES if everything else edit.object("keep").integer("value", 1, 1, 2**31)
    return turns


def _clear_reasoning(messages: list[Json], kept_turns: int) -> None:
    """A turn is all that the assistant does between two messages of the user's."""
    for message in reversed(messages):
        kept_turns -= message["role"] == "user"
        if kept_turns <= 0:
            message.pop("reasoning_content", None)


def _conversation(given: Fields) -> list[Json]:
    listed = fields.sequence("messages", given.get("messages"), MAX_MESSAGES)
    if not listed:
        raise RequestError("messages", "is empty")
    entries = [Fields(entry, f"messages[{at}]") for at, entry in enumerate(listed)]
    last_user = max((at for at, m in enumerate(entries) if m.get("role") == "user"), default=0)
    messages = [*_system(_blocks("system", given.get("system")))]
    for at, message in enumerate(entries):
        role, blocks = message.get("role"), _blocks(message.path("content"), message.get("content"))
        if role == "assistant":
            messages.append(_assistant(blocks))
        elif role == "user":
            messages += _user(blocks)
        elif role != "system":
            raise fields.mismatch(message.path("role"), "user, assistant or system", role)
        elif message.get("clear_at") != "next_user_message" or at > last_user:
            messages += (system | {"in_place": True} for system in _system(blocks))
    return messages


def _blocks(field: str, content: Any) -> list[Fields]:
    if content is None or isinstance(content, str):
        return [Fields({"type": "text", "text": content}, field)] if content is not None else []
    listed = fields.sequence(field, content, MAX_MESSAGES)
    return [Fields(block, f"{field}[{at}]") for at, block in enumerate(listed)]


def _text(block: Fields) -> str:
    """Renders any block that holds only text."""
    match block.string("type", "text"):
        case "tool_reference":
            return tool_reference(block)
        case "search_result":
            return _paragraphs(block.string("title"), block.string("source"), _content(block))
        case "document" if block.object("source").get("type") in ("text", "content"):
            source = block.object("source")
            text = source.string("data") or _content(source)
            return _paragraphs(block.string("title"), block.string("context"), text)
    return _plain_text(block)


def _plain_text(block: Fields) -> str:
    if (kind := block.string("type", "text")) != "text":
        raise RequestError(block.path("type"), f"only text is supported, not {kind[:40]!r}")
    return fields.string(block.path("text"), block.get("text"))


def _content(holder: Fields, read: Callable[[Fields], str] = _plain_text) -> str:
    return "\n\n".join(map(read, _blocks(holder.path("content"), holder.get("content"))))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _system(blocks: list[Fields]) -> Iterator[Json]:
    if system := _paragraphs(*(_BILLING_LINE.sub("", _text(block)) for block in blocks)):
        yield {"role": "system", "content": system}


def _user(blocks: list[Fields]) -> Iterator[Json]:
    texts = [_text(block) for block in blocks if block.get("type") != "tool_result"]
    for block in blocks:
        if block.get("type") == "tool_result":
            failed = block.flag("is_error") or block.get("status") == "failed"
            result = "Error: " * failed + _content(block, _text)
            yield {"role": "tool", "tool_call_id": block.string("tool_use_id"), "content": result}
    if texts or not blocks:
        yield {"role": "user", "content": "\n\n".join(texts)}


def _assistant(blocks: list[Fields]) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block.get("type"):
            case "thinking":
                thoughts.append(block.string("thinking"))
            case "tool_use":
                name = fields.string(block.path("name"), block.get("name"))
                function = {"name": name, "arguments": block.object("input").values}
                calls.append({"id": block.string("id"), "type": "function", "function": function})
            case kind if kind != "redacted_thinking":
                texts.append(_text(block))
    return {
        "role": "assistant",
        "content": texts,
        "reasoning_content": "".join(thoughts) or None,
        "tool_calls": calls,
    }


def _tool(given: Fields) -> Json:
    if (kind := given.string("type", "custom")) != "custom":
        raise RequestError(
            given.path("type"), f"Anthropic's own tool {kind[:40]!r} is not supported"
        )
    description = given.get("description")
    if examples := given.get("input_examples"):
        shown = f"Example inputs: {json.dumps(examples, ensure_ascii=False)}"
        description = _paragraphs(given.string("description"), shown)
    function = {
        "name": given.get("name"),
        "description": description,
        "parameters": given.object("input_schema").values,
        "strict": given.flag("strict") or None,
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _tool_choice(given: Fields) -> Json:
    kind = given.string("type", "auto")
    if kind not in (*_CHOICES, "tool"):
        raise fields.mismatch(given.path("type"), "auto, any, tool or none", kind)
    return {
        "tool_choice": _CHOICES.get(kind) or {"function": {"name": given.string("name")}},
        "parallel_tool_calls": not given.flag("disable_parallel_tool_use"),
    }
