"""Parses a client's JSON, after checking that its depth and size make that quick.

A parser holds the GIL from start to end, and ten million empty lists take it seconds, in which no
stream moves. Counting brackets and quotes first takes a small part of that.
"""

import json
import re
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from redline.spec.errors import RequestError
from redline.spec.files import decode_text, text_encoding

MAX_DEPTH = 256
MAX_ITEMS = 2**20  # objects, lists and strings, keys included
MAX_VALUES = 2**23  # of any kind

_UNMARKED = bytes(set(range(256)) - set(b'"[]{},'))
_NESTING = np.zeros(256, np.int8)
_NESTING[[*b"[{"]], _NESTING[[*b"]}"]] = 1, -1
_SLICE = 2**20
_MAX_LONE_SURROGATES = 2**16  # that are replaced; the field that holds any more is refused
_HIGH, _LOW = rb"[89ab][0-9a-f]{2}", rb"[c-f][0-9a-f]{2}"  # a surrogate's digits, after the first
_LONE_SURROGATE = re.compile(
    rb"\\u(?i:d(?:%b(?!\\ud%b)|(?<!\\ud%b\\ud)%b))" % (_HIGH, _LOW, _HIGH, _LOW)
)


def parse_json(data: bytes | bytearray, field: str = "body") -> Any:
    try:
        if text_encoding(data) != "utf-8":  # a BOM and UTF-16 are harmless
            data = decode_text(data).encode()
        _check_outline(data, field)
        try:
            return msgspec.json.decode(data)
        except (msgspec.MsgspecError, ValueError):  # `json` also takes NaN
            return json.loads(_without_lone_surrogates(data).decode())
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(field, f"is not valid JSON: {error}") from None


def _without_lone_surrogates(data: bytes | bytearray) -> bytes | bytearray:
    """JavaScript leaves half of an emoji where it cuts a tool's output. That becomes U+FFFD."""
    if not re.search(rb"\\u[dD]", data):
        return data
    # With escaped backslashes spelled otherwise, every backslash starts an escape.
    unambiguous = data.replace(b"\\\\", rb"\u005c")
    return _LONE_SURROGATE.sub(rb"\\ufffd", unambiguous, _MAX_LONE_SURROGATES)


def _escaped(text: NDArray[np.uint8]) -> NDArray[np.intp]:
    """The positions of the bytes that follow a backslash which is not itself escaped."""
    at = np.flatnonzero(text == ord("\\"))
    run_starts = np.maximum.accumulate(np.where(np.diff(at, prepend=-2) > 1, at, 0))
    return at[(at - run_starts) & 1 == 0] + 1


def _check_outline(data: bytes | bytearray, field: str) -> None:
    if len(data) <= MAX_ITEMS and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    depth = quotes = containers = commas = start = 0
    while start < len(data):
        piece = bytearray(data[start : start + _SLICE])
        escaped = _escaped(view := np.frombuffer(piece, np.uint8))
        view[escaped[escaped < len(piece)]] = 0
        # A backslash at the end escapes the next slice's first byte.
        start += _SLICE + (len(piece) in escaped[-1:])
        marks = np.frombuffer(piece.translate(None, _UNMARKED), np.uint8)
        quoting = marks == ord('"')
        outside = marks[np.logical_xor.accumulate(quoting) == quotes % 2]
        steps = _NESTING[outside]
        if depth + steps.cumsum().max(initial=0) > MAX_DEPTH:
            raise RequestError(field, f"is nested more than {MAX_DEPTH} deep")
        depth += int(steps.sum())
        quotes += int(np.count_nonzero(quoting))
        containers += int(np.count_nonzero(steps > 0))
        commas += int(np.count_nonzero(outside == ord(",")))
        if containers + quotes // 2 > MAX_ITEMS:
            raise RequestError(field, f"may hold {MAX_ITEMS} objects, lists and strings")
        if commas >= MAX_VALUES:
            raise RequestError(field, f"may hold {MAX_VALUES} values")
