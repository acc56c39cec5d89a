"""Reads any content of a message as text, in OpenAI's parts or in Anthropic's blocks.

A client sends its whole history at every turn, so a refusal would repeat, and end the conversation.
Nothing here refuses, except `refuse_media`. What has no reading of its own is shown as JSON.
"""

import binascii
import json
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any

from redline.engine.frontend.openai.left_out import log_media_left_out
from redline.spec.errors import RequestError
from redline.spec.files import text_encoding

Part = Mapping[str, Any]

PARAGRAPH = "\n\n"
REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "text-plain", "refusal")
_MEDIA_PART = re.compile(r"(?:input_|output_)?(image|audio|video|file|document)(?:_url|_embeds)?")
# Where a part may have its file. An object of the type `file` with none of these is plain data.
_FILE_KEYS = ("source", "file", "file_data", "file_id", "file_url", "data", "base64")
_TEXT_MEDIA_TYPE = re.compile(r"text/|application/(?:.*\+)?(?:json|xml|yaml)\b")
_DATA_URL = re.compile(r"data:([^,]{0,256});base64,")
# The values of these keys mean something only to the provider that wrote them.
_OPAQUE_KEY = re.compile(r"encrypted_.*|signature|cache_control|blob")
_MAX_NESTING = 4  # of content within parts; what lies deeper is shown as JSON


def as_text(content: Any, separator: str = PARAGRAPH, depth: int = 0) -> str:
    """`separator` stands between two parts of plain text. Other parts are paragraphs."""
    if isinstance(content, str):
        return content
    pieces, was_plain = [], False
    for part in parts_in(content):
        is_plain = part["type"] in _TEXT_PARTS
        if text := _part_text(part, depth):
            pieces += [separator if is_plain and was_plain else PARAGRAPH, text]
            was_plain = is_plain
    return "".join(pieces[1:])


def parts_in(content: Any) -> list[Part]:
    """Each has a `type`. Content that is plain data, as a tool may return, is one part of JSON."""
    listed = content if isinstance(content, list) else [content]
    parts = [_typed(entry) for entry in listed if entry is not None]
    typed = [part for part in parts if part]
    return typed if len(typed) == len(parts) else [{"type": "text", "text": _json(content)}]


def reasoning_in(value: Any) -> str:
    """Reads a string, an object that holds one, or a list of those. Encrypted ones have no text."""
    if isinstance(value, list):
        return "".join(map(reasoning_in, value))
    if isinstance(value, dict):
        keys = "thinking", "text", "reasoning", "content", "summary"
        return reasoning_in(next(filter(None, map(value.get, keys)), ""))
    return value if isinstance(value, str) else ""


def paragraphs(*contents: Any, depth: int = 0) -> str:
    return PARAGRAPH.join(filter(None, (as_text(each, depth=depth) for each in contents)))


def refuse_media(messages: Sequence[Part]) -> None:
    """Refuses an image or the like in a conversation's first question, where nothing is lost yet.

    Anywhere else it becomes a note, from which the model can tell that it has missed something.
    """
    if any(message.get("role") in ("assistant", "tool") for message in messages):
        return
    for at, part in enumerate(parts_in(messages[-1].get("content"))):
        if (kind := _media_kind(part)) and _file_content(part) is None:
            field = f"messages[{len(messages) - 1}].content[{at}]"
            raise RequestError(field, f"only text is supported, and this {kind} has none")


def _typed(entry: Any) -> Part | None:
    if isinstance(entry, str):
        return {"type": "text", "text": entry}
    if not isinstance(entry, dict):
        return None
    if isinstance(entry.get("type"), str):
        return entry
    # vLLM takes a part without a type, whose one key says what it is.
    kind, *others = (entry.keys() - {"type", "cache_control", "uuid"}) or [""]
    is_part = not others and (kind == "text" or (kind.endswith("_url") and _MEDIA_PART.match(kind)))
    return entry | {"type": kind} if is_part else None


def _part_text(part: Part, depth: int) -> str:
    kind = part["type"]
    if kind in _TEXT_PARTS:
        text = part.get("refusal" if kind == "refusal" else "text") or ""
        return text if isinstance(text, str) else _json(text)
    if kind in REASONING_PARTS:
        return reasoning_in(part)
    if depth >= _MAX_NESTING or (contents := _contents(part)) is None:
        return _json(_readable(part))
    return paragraphs(*contents, depth=depth + 1)


def _contents(part: Part) -> list[Any] | None:
    """What a part has to say, if its type is known."""
    if _media_kind(part):
        name = part.get("title") or _holder(part).get("filename")
        return [name, part.get("context"), _file_or_note(part)]
    match part["type"]:
        case "tool_reference" | "tool_addition":  # here every tool is in the prompt already
            return [f"The tool {_tool_name(part)} is available."]
        case "tool_removal":
            return [f"The tool {_tool_name(part)} is no longer available."]
        case "search_result" | "web_fetch_result" | "tool_result" | "compaction":
            return [*map(part.get, ("title", "source", "url", "content"))]
        case "fallback":  # it marks where another model took over
            return []
    return None


def _tool_name(part: Any) -> str:
    if not isinstance(part, dict):
        return ""
    name = part.get("tool_name") or part.get("name") or part.get("server_name")
    return name if isinstance(name, str) else _tool_name(part.get("tool") or part.get("definition"))


def _media_kind(part: Part) -> str | None:
    kind = part.get("type")
    if kind in ("file", "document") and part.keys().isdisjoint(_FILE_KEYS):
        return None
    found = _MEDIA_PART.fullmatch(kind) if isinstance(kind, str) else None
    return found[1] if found else None


def _holder(part: Part) -> Part:
    """The object that describes a part's file."""
    return next((part[key] for key in ("source", "file") if isinstance(part.get(key), dict)), part)


def _file_or_note(part: Part) -> Any:
    if (content := _file_content(part)) is not None:
        return content
    kind = str(_media_kind(part))
    log_media_left_out(kind)
    return f"[The {kind} here was left out, because this model reads only text.]"


def _file_content(part: Part) -> Any:
    """Returns None unless the part's file is text, and came with the request."""
    holder = _holder(part)
    data = holder.get("file_data") or holder.get("data") or holder.get("base64")
    if holder.get("type") in ("text", "content"):
        return data or holder.get("content") or ""
    if not isinstance(data, str):
        return None
    media_type = holder.get("media_type") or holder.get("mime_type")
    if url := _DATA_URL.match(data):
        media_type, data = url[1], data[url.end() :]
    if not _TEXT_MEDIA_TYPE.match(str(media_type)[:256]):
        return None
    try:
        decoded = b64decode(data.encode())
    except binascii.Error:
        return None
    return decoded.decode(text_encoding(decoded), "replace")


def _readable(value: Any) -> Any:
    """A copy of a part without its encoded data, which would fill the context and say nothing."""
    if isinstance(value, list):
        return [*map(_readable, value)]
    if not isinstance(value, dict):
        return value
    if _media_kind(value):
        return _readable(_file_or_note(value))
    return {key: _readable(each) for key, each in value.items() if not _OPAQUE_KEY.fullmatch(key)}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
