"""Reads any content of a message as text, in OpenAI's parts or in Anthropic's blocks.

Nothing here refuses. What has no reading of its own is shown as JSON, and `media.py` decides what
becomes of images and other files.
"""

import binascii
import json
import re
from base64 import b64decode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from redline.engine.frontend.openai.left_out import log_media_left_out
from redline.spec.files import text_encoding

Part = Mapping[str, Any]

PARAGRAPH = "\n\n"
REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "text-plain", "refusal")
_MEDIA_PART = re.compile(
    r"(?:input_|output_)?(image|audio|video|file|document)(?:_url|_embeds|_pil)?"
)
# Where a part may have its file. An object of the type `file` with none of these is plain data.
_FILE_KEYS = ("source", "file", "file_data", "file_id", "file_url", "data", "base64")
_TEXT_MEDIA_TYPE = re.compile(r"text/|application/(?:.*\+)?(?:json|xml|yaml)\b")
_DATA_URL = re.compile(r"\Adata:([^,]{0,256});base64,")
# The values of these keys mean something only to the provider that wrote them.
_OPAQUE_KEY = re.compile(r"encrypted_.*|signature|cache_control|blob")
_MAX_NESTING = 4  # of content within parts; what lies deeper is shown as JSON


@dataclass(frozen=True, eq=False)
class Media:
    """A part that is an image, a video, audio, or a file that is not text."""

    kind: str
    part: Part
    field: str


class Pieces(list[str | Media]):
    """Content that has been read, and holds media. No separator stands beside those."""


def as_text(content: Any, separator: str = PARAGRAPH) -> str:
    """`separator` stands between two parts of plain text. Other parts are paragraphs."""
    if isinstance(content, str):
        return content
    read = with_media(parts_in(content), "", separator) if content is not None else ""
    return read if isinstance(read, str) else joined(read)


def with_media(
    parts: Sequence[Part], field: str, separator: str = PARAGRAPH, places: Sequence[int] = ()
) -> str | Pieces:
    """As `as_text`, but keeps the media. `places` are the parts' indices in the list `field`."""
    if len(parts) == 1 and parts[0]["type"] == "text" and type(text := parts[0].get("text")) is str:
        return text  # a long history has hundreds of these
    fields = (f"{field}[{at}]" for at in places or range(len(parts)))
    pieces = Pieces(_separated(zip(fields, parts, strict=True), separator, 0))
    return pieces if any(isinstance(each, Media) for each in pieces) else joined(pieces)


def joined(pieces: Iterable[str | Media], notes: Mapping[int, str] = {}) -> str:
    """Each of the media becomes a note. `notes` has those that give another reason, by `id`."""
    texts: list[str] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        own = [x if isinstance(x, str) else notes.get(id(x)) or _unread(x.kind) for x in run]
        texts += ["".join(own)] if is_text else own
    return PARAGRAPH.join(filter(None, texts))


def note(kind: str, reason: str) -> str:
    """From this, the model can tell that it has missed something."""
    return f"[The {kind} here was left out, because {reason}.]"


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


def paragraphs(*contents: Any) -> str:
    return PARAGRAPH.join(filter(None, map(as_text, contents)))


def _pieces(content: Any, separator: str, field: str, depth: int) -> list[str | Media]:
    if isinstance(content, Media):
        return [content]
    return _separated(((field, part) for part in parts_in(content)), separator, depth)


def _separated(parts: Iterable[tuple[str, Part]], separator: str, depth: int) -> list[str | Media]:
    pieces: list[str | Media] = []
    was_plain = False
    for field, part in parts:
        is_plain = part["type"] in _TEXT_PARTS
        if own := [piece for piece in _part_pieces(part, field, depth) if piece]:
            _extend(pieces, own, separator if is_plain and was_plain else PARAGRAPH)
            was_plain = is_plain
    return pieces


def _extend(pieces: list[str | Media], more: list[str | Media], separator: str) -> None:
    if pieces and more and isinstance(pieces[-1], str) and isinstance(more[0], str):
        pieces.append(separator)
    pieces += more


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


def _part_pieces(part: Part, field: str, depth: int) -> list[str | Media]:
    kind = part["type"]
    if kind in _TEXT_PARTS:
        text = part.get("refusal" if kind == "refusal" else "text") or ""
        return [text if isinstance(text, str) else _json(text)]
    if kind in REASONING_PARTS:
        return [reasoning_in(part)]
    if depth >= _MAX_NESTING or (contents := _contents(part, field)) is None:
        return [_json(_readable(part))]
    pieces: list[str | Media] = []
    for content in contents:
        _extend(pieces, _pieces(content, PARAGRAPH, field, depth + 1), PARAGRAPH)
    return pieces


def _contents(part: Part, field: str) -> list[Any] | None:
    """What a part has to say, if its type is known."""
    if kind := _media_kind(part):
        name, content = part.get("title") or _holder(part).get("filename"), _file_content(part)
        return [name, part.get("context"), Media(kind, part, field) if content is None else content]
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
    if found and found[1] in ("file", "document") and _media_type(part).startswith("image/"):
        return "image"
    return found[1] if found else None


def _holder(part: Part) -> Part:
    """The object that describes a part's file."""
    return next((part[key] for key in ("source", "file") if isinstance(part.get(key), dict)), part)


def _unread(kind: str) -> str:
    log_media_left_out(kind)
    return note(kind, "this model cannot read it")


def _data(part: Part) -> Any:
    return next(filter(None, map(_holder(part).get, ("file_data", "data", "base64"))), None)


def _media_type(part: Part) -> str:
    holder, data = _holder(part), _data(part)
    if isinstance(data, str) and (url := _DATA_URL.match(data)):
        return url[1]
    return str(holder.get("media_type") or holder.get("mime_type"))[:256]


def _file_content(part: Part) -> Any:
    """Returns None unless the part's file is text, and came with the request."""
    holder, data = _holder(part), _data(part)
    if holder.get("type") in ("text", "content"):
        return data or holder.get("content") or ""
    if not (isinstance(data, str) and _TEXT_MEDIA_TYPE.match(_media_type(part))):
        return None
    try:
        decoded = b64decode(_DATA_URL.sub("", data, 1).encode())
    except binascii.Error:
        return None
    return decoded.decode(text_encoding(decoded), "replace")


def _readable(value: Any) -> Any:
    """A copy of a part without its encoded data, which would fill the context and say nothing."""
    if isinstance(value, list):
        return [*map(_readable, value)]
    if not isinstance(value, dict):
        return value
    if kind := _media_kind(value):
        return _unread(kind) if (content := _file_content(value)) is None else _readable(content)
    return {key: _readable(each) for key, each in value.items() if not _OPAQUE_KEY.fullmatch(key)}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
