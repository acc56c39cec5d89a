"""Rewords a request to Anthropic's Messages API as one to OpenAI's chat."""

import re
from collections.abc import Iterator
from typing import Any

from redline.api.openai.call import Json
from redline.api.openai.conversation import MAX_MESSAGES
from redline.api.openai.tool_choice import MAX_TOOLS
from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.spec.errors import RequestError

_SAME = ("max_tokens", "temperature", "top_p", "top_k", "seed", "ignore_eos")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code opens its system prompt with a block that changes with each request, which would
# make every turn miss the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"
# The client's names for the fields that an error may blame.
_FIELD_NAMES = {
    r"^stop$": "stop_sequences",
    r"^response_format": "output_config.format",
    r"^tool_choice\.function$": "tool_choice.name",
    r"\.function\.parameters$": ".input_schema",
    r"\.function\.name$": ".name",
}


def as_chat(given: Fields) -> Fields:
    given.refuse({"mcp_servers": "calling MCP servers", "container": "running code"})
    body = {name: given.get(name) for name in _SAME}
    body |= {"messages": _conversation(given), "stop": given.get("stop_sequences")}
    body["continue_final_message"] = True  # a last message of the assistant's is a prefill
    if (tools := given.get("tools")) is not None:
        listed = enumerate(fields.sequence("tools", tools, MAX_TOOLS))
        body["tools"] = [_tool(Fields(tool, f"tools[{at}]")) for at, tool in listed]
    body |= _tool_choice(given.object("tool_choice"))
    variables = dict(given.object("chat_template_kwargs").values)
    if thinking := given.object("thinking").string("type"):
        variables.setdefault("enable_thinking", thinking != "disabled")
    body["chat_template_kwargs"] = variables
    wanted = given.object("output_config").object("format")
    if wanted.values or (wanted := given.object("output_format")).values:
        body["response_format"] = {"type": "json_schema", "schema": wanted.get("schema")}
    return Fields(body)


def with_clients_field(error: RequestError) -> RequestError:
    """For an error about what `as_chat` made."""
    field = error.field
    for pattern, name in _FIELD_NAMES.items():
        field = re.sub(pattern, name, field)
    return RequestError(field, error.problem)


def _conversation(given: Fields) -> list[Json]:
    listed = fields.sequence("messages", given.get("messages"), MAX_MESSAGES)
    if not listed:
        raise RequestError("messages", "is empty")
    texts = _texts("system", given.get("system"))
    system = "\n\n".join(text for text in texts if not text.startswith(_BILLING_BLOCK))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for at, entry in enumerate(listed):
        message = Fields(entry, f"messages[{at}]")
        role, blocks = message.get("role"), _blocks(message.path("content"), message.get("content"))
        if role == "assistant":
            messages.append(_assistant(blocks))
        elif role in ("user", "system"):  # many templates take a system message only at the start
            messages += _user(blocks)
        else:
            raise fields.mismatch(message.path("role"), "user or assistant", role)
    return messages


def _blocks(field: str, content: Any) -> list[Fields]:
    if content is None or isinstance(content, str):
        return [Fields({"type": "text", "text": content}, field)] if content is not None else []
    listed = fields.sequence(field, content, MAX_MESSAGES)
    return [Fields(block, f"{field}[{at}]") for at, block in enumerate(listed)]


def _text(block: Fields) -> str:
    kind = block.string("type", "text")
    if kind != "text":
        raise RequestError(block.path("type"), f"only text is supported, not {kind[:40]!r}")
    return fields.string(block.path("text"), block.get("text"))


def _texts(field: str, content: Any) -> list[str]:
    return [_text(block) for block in _blocks(field, content)]


def _user(blocks: list[Fields]) -> Iterator[Json]:
    texts = [_text(block) for block in blocks if block.get("type") != "tool_result"]
    for block in blocks:
        if block.get("type") == "tool_result":
            result = "\n\n".join(_texts(block.path("content"), block.get("content")))
            result = f"Error: {result}" if block.flag("is_error") else result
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
        "content": "".join(texts),
        "reasoning_content": "".join(thoughts) or None,
        "tool_calls": calls,
    }


def _tool(given: Fields) -> Json:
    if (kind := given.string("type", "custom")) != "custom":
        raise RequestError(
            given.path("type"), f"Anthropic's own tool {kind[:40]!r} is not supported"
        )
    function = {
        "name": given.get("name"),
        "description": given.get("description"),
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
