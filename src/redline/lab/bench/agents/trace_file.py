"""Reads traces, which hold lengths, times and block ids but no text.

kv-cache-tester's WEKA files have one conversation in each JSON object. Mooncake's JSON Lines have
one request in each. A row's own keys tell which it is.
"""

import functools
import itertools
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from redline.lab.client.vocabulary import common_length
from redline.lab.errors import FileError, file_errors
from redline.lab.io.json_lines import file_version, parse_entries, read_text

_MAX_LENGTH = 2**24
_MAX_TIME = 1e15  # a timestamp may count milliseconds since 1970
_MAX_DEPTH = 16
_WEKA_BLOCK_TOKENS, _MOONCAKE_BLOCK_TOKENS = 64, 512
_INPUT_KEYS = ("input_length", "input_tokens")
_OUTPUT_KEYS = ("output_length", "output_tokens")

BlockId = int | str


class Request(NamedTuple):
    """One turn. Its prompt is the first `kept` blocks of the previous one, and then `added`.

    The last block may be partly filled. Tokens beyond the blocks are shared with no other prompt.
    """

    input_tokens: int
    output_tokens: int
    wait: float  # seconds after the previous reply, and after its sub-agents
    kept: int | None  # None means that the tokens follow the previous prompt and its reply
    added: list[BlockId]
    subagents: list["Trace"]  # these run together, before this turn


class Trace(NamedTuple):
    """One conversation."""

    requests: list[Request]
    block_tokens: int
    shares_ids: bool  # whether its block ids mean the same in other conversations
    arrival: float | None = None  # seconds after the file's first request


class TraceFile(NamedTuple):
    traces: list[Trace]
    is_log: bool  # Mooncake's conversations form one log, whose order matters
    warnings: list[str]


def trace_paths(name: str) -> list[Path]:
    """Returns the file itself, or the JSON files of a folder."""
    path = Path(os.path.expanduser(name))
    if not path.is_dir():
        return [path]
    with file_errors(path, "read"):
        paths = sorted(each for each in path.iterdir() if not each.name.startswith("."))
    if paths := [each for each in paths if each.suffix.lower() in (".json", ".jsonl")]:
        return paths
    raise FileError(f"{path} holds no .json or .jsonl file")


def read_traces(path: Path) -> TraceFile:
    """Reads the file, or returns an earlier result if it is unchanged, as in a sweep."""
    return _read(path, file_version(path))


@functools.lru_cache(maxsize=1024)
def _read(path: Path, version: object) -> TraceFile:
    entries, warnings = parse_entries(read_text(path), str(path))
    is_log = not (entries and isinstance(entries[0].value, dict) and "requests" in entries[0].value)
    rows: list[Any] = []
    for line, value in entries:
        try:
            if not isinstance(value, dict):
                raise ValueError("a row of a trace must be an object")
            rows.append(_log_row(value) if is_log else _weka_trace(value))
        except ValueError as error:
            raise FileError(f"{path}, line {line}: {error}") from None
    traces = _log_traces(rows) if is_log else [trace for each in rows for trace in each]
    if not traces:
        raise FileError(f"{path} holds no request" + "".join(f"; {each}" for each in warnings))
    return TraceFile(traces, is_log, warnings)


def _weka_trace(row: dict[str, Any]) -> list[Trace]:
    size = _count(row, "block_size", least=1, default=_WEKA_BLOCK_TOKENS)
    scope = str(row.get("hash_id_scope") or "local").strip().lower()
    if scope not in ("local", "global"):
        raise ValueError(f"hash_id_scope must be local or global, not {row['hash_id_scope']!r:.40}")
    return _weka_conversation(row, Trace([], size, scope == "global"), "requests")


def _weka_conversation(row: dict[str, Any], blank: Trace, where: str) -> list[Trace]:
    """Returns the conversation, or only its sub-agents if it has no turn of its own."""
    entries = row.get("requests")
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise ValueError(f"{where} must be a list of objects")
    if where.count("[") > _MAX_DEPTH:
        raise ValueError(f"sub-agents are nested more than {_MAX_DEPTH} deep")
    requests: list[Request] = []
    subagents: list[Trace] = []
    ended = delegated = 0.0
    for place, entry in enumerate(entries):
        nested = "requests" in entry or entry.get("type") == "subagent"
        if nested:
            subagents += _weka_conversation(entry, blank, f"{where}[{place}].requests")
        try:
            if nested:
                delegated = max(delegated, _number(entry, "duration_ms", default=0) / 1000)
                continue
            began = _number(entry, "t", default=ended)
            # The recorded wait includes the sub-agents' time, and they will take their own.
            wait = _number(entry, "think_time", default=max(began - ended, 0)) - delegated
            ended = began + _number(entry, "api_time", default=0)
            lengths = _count(entry, "in"), _count(entry, "out")
            wait = max(wait, 0) if requests else 0
            requests.append(Request(*lengths, wait, 0, _block_ids(entry) or [], subagents))
        except ValueError as error:
            raise ValueError(f"{where}[{place}]: {error}") from None
        subagents, delegated = [], 0.0
    if not requests:
        return subagents
    requests[-1].subagents.extend(subagents)
    _name_last_blocks(requests, blank.block_tokens)
    return [blank._replace(requests=_as_changes(requests, blank.block_tokens))]


def _name_last_blocks(requests: list[Request], size: int) -> None:
    """Gives a prompt's partly filled block, which has no id, the id that it gets once it is full.

    A turn that only appends then repeats the whole previous prompt, as the real one did. That
    matters to a server that keeps recurrent state at the end of a prompt.
    """
    for request, following in reversed(list(itertools.pairwise(requests))):
        ids, count = request.added, len(request.added)
        if count == request.input_tokens // size and following.added[:count] == ids:
            ids += following.added[count : count + 1]


def _as_changes(requests: list[Request], size: int) -> list[Request]:
    """Leaves each request only the ids that differ from the previous one's, to save memory."""
    changes = []
    previous: list[BlockId] = []
    for request in requests:
        if request.kept is not None:
            ids = request.added[: math.ceil(request.input_tokens / size)]
            kept = common_length(previous, ids)
            request, previous = request._replace(kept=kept, added=ids[kept:]), ids
        changes.append(request)
    return changes


class _LogRow(NamedTuple):
    session: object
    time: float | None  # seconds
    delay: float | None
    request: Request


def _log_row(row: dict[str, Any]) -> _LogRow:
    inputs, outputs = (
        next((name for name in names if name in row), None) for names in (_INPUT_KEYS, _OUTPUT_KEYS)
    )
    if not inputs or not outputs:
        found = ", ".join(f"{name!r:.40}" for name in list(row)[:8]) or "no key"
        raise ValueError(
            "a row of a trace needs requests (WEKA), or input_length and output_length "
            f"(Mooncake); it has {found}"
        )
    time, delay = (
        None if _is_blank(row.get(name)) else _number(row, name) / 1000
        for name in ("timestamp", "delay")
    )
    ids, session = _block_ids(row), row.get("session_id")
    request = Request(
        _count(row, inputs), _count(row, outputs), 0, None if ids is None else 0, ids or [], []
    )
    return _LogRow(object() if _is_blank(session) else str(session), time, delay, request)


def _log_traces(rows: list[_LogRow]) -> list[Trace]:
    """Joins the rows that share a `session_id` into one conversation."""
    size = _MOONCAKE_BLOCK_TOKENS
    # The format does not state its block size. If ids are too many for the usual one, it is less.
    for row in rows:
        while size > 1 and (len(row.request.added) - 1) * size > row.request.input_tokens:
            size //= 2
    sessions: dict[object, list[_LogRow]] = {}
    for row in rows:
        sessions.setdefault(row.session, []).append(row)
    origin = min((row.time for row in rows if row.time is not None), default=0)
    traces = []
    for first, *later in sessions.values():
        requests = [first.request._replace(kept=0)]
        for before, row in zip([first, *later], later, strict=False):
            gap = 0 if row.time is None or before.time is None else max(row.time - before.time, 0)
            requests.append(row.request._replace(wait=gap if row.delay is None else row.delay))
        arrival = None if first.time is None else first.time - origin
        traces.append(Trace(_as_changes(requests, size), size, True, arrival))
    return sorted(traces, key=lambda trace: trace.arrival or 0)


def _block_ids(row: dict[str, Any]) -> list[BlockId] | None:
    """An id may be any name. A whole number is the same id however it is written."""
    if (ids := row.get("hash_ids")) is None:
        return None
    if isinstance(ids, list) and (kinds := set(map(type, ids))) <= {int, float, str}:
        return ids if kinds <= {int} else list(map(_block_id, ids))
    raise ValueError(f"hash_ids must be a list of numbers or strings, not {ids!r:.40}")


def _block_id(value: object) -> BlockId:
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 100 else ascii(text)


def _count(row: dict[str, Any], name: str, least: int = 0, default: int | None = None) -> int:
    """Reads a length. A trace may record 0 tokens, but a request needs one."""
    value = _number(row, name, default)
    if value % 1 or not least <= value <= _MAX_LENGTH:
        limits = f"from {least} to {_MAX_LENGTH:,}"
        raise ValueError(f"{name} must be a whole number {limits}, not {row[name]!r:.40}")
    return max(int(value), 1)


def _number(row: dict[str, Any], name: str, default: float | None = None) -> float:
    if _is_blank(value := row.get(name)):
        if default is None:
            raise ValueError(f"{name} is missing")
        return default
    try:
        number = float(str(value)) if isinstance(value, int | float | str) else math.nan
    except ValueError:
        number = math.nan
    if not 0 <= number <= _MAX_TIME:
        raise ValueError(f"{name} must be a number from 0 to {_MAX_TIME:g}, not {value!r:.40}")
    return number


def _is_blank(value: object) -> bool:
    return value is None or value == ""
