"""Rewords the messages of Anthropic's API, which are made of blocks, as those of OpenAI's chat."""

import re
from collections.abc import Iterator
from typing import Any

from redline.api.anthropic.tools import as_function
from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.content import (
    Part,
    Pieces,
    as_text,
    paragraphs,
    parts_in,
    reasoning_in,
    with_media,
)
from redline.engine.frontend.openai.conversation import listed_messages

_SYSTEM_ROLES = ("system", "developer")
# Claude Code opens its system prompt with a line that changes with each request, which would
# make every turn miss the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def chat_messages(given: Fields) -> list[Json]:
    entries = listed_messages(given.get("messages"))
    last_user = max((at for at, m in enumerate(entries) if m.get("role") == "user"), default=0)
    messages: list[Json] = []
    for at, message in enumerate(entries):
        role, blocks = message.get("role"), parts_in(message.get("content"))
        if role in _SYSTEM_ROLES:
            if message.get("clear_at") != "next_user_message" or at > last_user:
                messages += (system | {"in_place": True} for system in _system(blocks))
            continue
        if summaries := [n for n, block in enumerate(blocks) if _is_summary(block)]:
            # A summary stands for all that came before it.
            summary, *blocks = blocks[summaries[-1] :]
            messages = [{"role": "user", "content": as_text(summary)}]
            if not blocks:
                continue
        if role == "assistant":
            messages += _assistant(blocks)
        elif role in ("user", "tool"):
            messages += _user(blocks, role, message.path("content"))
        else:
            raise fields.mismatch(message.path("role"), "user, assistant or system", role)
    return [*_system(parts_in(given.get("system"))), *messages]


def _is_summary(block: Part) -> bool:
    return block["type"] == "compaction" and bool(block.get("content"))


def _is_result(block: Part) -> bool:
    """The results of Anthropic's own tools have types such as `web_search_tool_result`."""
    return bool(block["type"].endswith("tool_result"))


def _system(blocks: list[Part]) -> Iterator[Json]:
    if text := paragraphs(*(_BILLING_LINE.sub("", as_text(block)) for block in blocks)):
        tools = [*filter(None, map(_added_tool, blocks))]
        yield {"role": "system", "content": text} | ({"tools": tools} if tools else {})


def _added_tool(block: Any) -> Json | None:
    match block:
        case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
            return as_function(Fields(definition, "tool_addition.tool.definition"))
    return None


def _user(blocks: list[Part], role: str, field: str) -> Iterator[Json]:
    """Results come first, since they answer the calls of the message before."""
    yield from map(_result, filter(_is_result, blocks))
    places = [at for at, block in enumerate(blocks) if not _is_result(block)]
    if places or not blocks:
        others = [blocks[at] for at in places]
        yield {"role": role, "content": with_media(others, field, places=places)}


def _result(block: Part) -> Json:
    """Nothing in a result is refused, so its parts need no field."""
    content = with_media(parts_in(block.get("content")), "")
    if block.get("is_error") or block.get("status") == "failed":
        content = f"Error: {content}" if isinstance(content, str) else Pieces(["Error: ", *content])
    return {"role": "tool", "tool_call_id": as_text(block.get("tool_use_id")), "content": content}


def _assistant(blocks: list[Part]) -> Iterator[Json]:
    """A tool that ran on Anthropic's servers has its call and its result within one message."""
    run: list[Part] = []
    for block in blocks:
        if not _is_result(block):
            run.append(block)
            continue
        if run:
            yield _reply(run)
        yield _result(block)
        run = []
    if run or not blocks:
        yield _reply(run)


def _reply(blocks: list[Part]) -> Json:
    thoughts, calls, others = [], [], []
    for block in blocks:
        if block["type"].endswith("tool_use"):
            calls.append(block)
        elif block["type"] == "thinking":
            thoughts.append(block)
        elif block["type"] != "redacted_thinking":
            others.append(block)
    return {
        "role": "assistant",
        "content": others,
        "reasoning_content": reasoning_in(thoughts) or None,
        "tool_calls": calls,
    }
