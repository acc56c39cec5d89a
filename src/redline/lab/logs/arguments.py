"""Parses the arguments that a server printed as a Python repr, without running any of it."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

_MAX_ARGUMENTS = 2000
_MAX_VALUE = 4000  # characters; a longer value is kept as text, and cut
_MARK = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[][(){},]""")
_ENTRY = re.compile(r"""\s*(?:(\w{1,80})=|['"](\w{1,80})['"]:)\s*(.*)""", re.DOTALL)


def parse_arguments(text: str) -> dict[str, Any]:
    """Parses the text after the opening bracket of `Name(a=1)` or `{'a': 1}`.

    A value that is not a literal stays text. If the line was cut short, its last value is left out.
    """
    found: dict[str, Any] = {}
    for piece in _pieces(text):
        if (entry := _ENTRY.match(piece)) and len(found) < _MAX_ARGUMENTS:
            found[entry[1] or entry[2]] = _literal(entry[3].strip())
    return found


def _pieces(text: str) -> Iterator[str]:
    """Splits at the commas that are outside quotes and brackets."""
    start = depth = 0
    for mark in _MARK.finditer(text):
        depth += (mark[0] in ("(", "[", "{")) - (mark[0] in (")", "]", "}"))
        if depth < 0 or (depth == 0 and mark[0] == ","):
            yield text[start : mark.start()]
            start = mark.end()
        if depth < 0:
            return


def _literal(text: str) -> Any:
    if len(text) > _MAX_VALUE:
        return text[:_MAX_VALUE] + "..."
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
