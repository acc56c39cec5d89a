"""Reads a user's file of JSON values: one on each line, pretty-printed, or all in one array."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from redline.lab.errors import FileError, file_errors
from redline.spec.files import text_encoding

MAX_NESTING = 64  # levels of JSON, in anything that is sent to a server
_MAX_BYTES = 2**30
_MAX_DAMAGED = 100
_GAP = re.compile(r"[\s\ufeff]*")  # concatenated files can have a BOM in the middle
_ARRAY_GAP = re.compile(r"[\s,]*")
_NEXT_OBJECT = re.compile(r"[\r\n]\ufeff?(?=\{)")
_decode = json.JSONDecoder().raw_decode  # accepts the bare Infinity that bench_serving writes


class Entry(NamedTuple):
    """One JSON value, and the line of the file on which it starts."""

    line: int
    value: Any


def read_text(path: Path, most: int = _MAX_BYTES) -> str:
    """Returns a file's text, without BOMs at its start or a cut character at its end."""
    with file_errors(path, "read"), path.open("rb") as file:
        size = path.stat().st_size
        data = file.read(most + 1) if size <= most else b""  # a pipe reports no size
    if max(size, len(data)) > most:
        raise FileError(f"{path} is larger than the limit of {most >> 20:,} MiB")
    try:
        return codecs.getincrementaldecoder(text_encoding(data))().decode(data).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None


def file_version(path: Path) -> tuple[int, int] | None:
    """A cache key that changes when the file does. A pipe's never does, since it is read once."""
    with file_errors(path, "read"):
        status = path.stat()
    return (status.st_mtime_ns, status.st_size) if path.is_file() else None


def parse_entries(text: str, name: str, *, appended: bool = False) -> tuple[list[Entry], list[str]]:
    """Returns the values, and a warning for each one that was cut short and left out.

    Normally only the last value may be cut. In a file that is `appended` to, a crash can have cut
    any line. Any other damage raises FileError.
    """
    entries: list[Entry] = []
    warnings: list[str] = []
    line, counted = 1, 0
    newline = "\n" if "\n" in text else "\r"
    for position, value in _scan(text, appended):
        line += text.count(newline, counted, position)
        counted = position
        if not isinstance(value, _Damage):
            entries.append(Entry(line, value))
        elif value.cut and len(warnings) < _MAX_DAMAGED:
            warnings.append(f"{name}, line {line}: cut short, so it was left out")
        else:
            raise FileError(f"{name}, line {line}: {value.problem}")
    return entries, warnings


def nesting(value: Any) -> int:
    """Returns how many levels of lists and dicts a value has. It uses no recursion."""
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth


def positive_int(value: Any) -> int | None:
    """Returns a value from someone else's JSON or log if it can be a count, and None if not."""
    return value if type(value) is int and 0 < value < 2**53 else None


class _Damage(NamedTuple):
    problem: str
    cut: bool


def _scan(text: str, appended: bool) -> Iterator[tuple[int, Any]]:
    """Yields each value with its offset in the text, or a `_Damage` where parsing fails."""
    position = _skip(_GAP, text, 0)
    in_array = text.startswith("[", position)
    position += in_array
    while (position := _skip(_ARRAY_GAP if in_array else _GAP, text, position)) < len(text):
        if in_array and text[position] == "]":
            in_array, position = False, position + 1
            continue
        try:
            value, end = _decode(text, position)
        except RecursionError:
            yield position, _Damage("nested too deeply", False)
            return
        except ValueError as error:
            following = None if in_array else _NEXT_OBJECT.search(text, position)
            end = following.end() if following else len(text)
            cut = (appended or not following) and _is_cut(text[position:end].rstrip())
            value = _Damage(f"not JSON ({getattr(error, 'msg', 'a number is too long')})", cut)
            in_array = False
        yield position, value
        position = end
    if in_array:
        yield position, _Damage("the array has no end", True)


def _is_cut(fragment: str) -> bool:
    """Whether the fragment is the start of a valid object whose end is missing."""
    try:
        _decode(fragment)
    except json.JSONDecodeError as error:
        unfinished = re.fullmatch(r"[\w.+\\-]{0,12}", fragment[error.pos :])
        return fragment[0] == "{" and bool(unfinished or error.msg.startswith("Unterminated"))
    except (ValueError, RecursionError):
        pass
    return False


def _skip(gap: re.Pattern[str], text: str, position: int) -> int:
    match = gap.match(text, position)
    return match.end() if match else position
