"""Parsers for the values of flags that several commands take: paths, lists, times and JSON."""

import argparse
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from redline.lab.io.json_lines import MAX_NESTING, nesting

_T = TypeVar("_T")


def user_path(text: str) -> Path:
    """Expands ~, which a shell leaves alone in --flag=~/file."""
    return Path(os.path.expanduser(text))


def listed(
    parse: Callable[[str], _T], example: str = "8 or 1,8,64"
) -> Callable[[str], tuple[_T, ...]]:
    """Turns a parser of one value into a parser of a list such as 1,8,64."""

    def parse_list(text: str) -> tuple[_T, ...]:
        parts = text.replace(",", " ").split()
        if re.search(r",0\d", text):
            raise argparse.ArgumentTypeError(f"a comma separates values; write {text!r} without")
        try:
            return tuple(map(parse, parts or [""]))
        except ValueError:
            raise argparse.ArgumentTypeError(f"takes values like {example}, not {text!r}") from None

    return parse_list


def seconds(text: str) -> float:
    """Parses a time such as 90, 90s, 10m or 2h."""
    number, unit = re.split(r"(?=[smh]?$)", text.strip().lower(), maxsplit=1)
    try:
        return float(number) * {"": 1, "s": 1, "m": 60, "h": 3600}[unit]
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes a time like 90, 10m or 2h, not {text!r}") from None


def json_body(text: str) -> dict[str, Any]:
    """Parses and checks --extra-request-body."""
    try:
        body = json.loads(text)
        json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(body, dict) or not isinstance(body.get("sampling_params", {}), dict):
        raise argparse.ArgumentTypeError("must be a JSON object, and so must its sampling_params")
    if any(each.get("n") not in (None, 1) for each in (body, body.get("sampling_params", {}))):
        raise argparse.ArgumentTypeError("may not set n: each request is timed as one stream")
    if nesting(body) > MAX_NESTING:
        raise argparse.ArgumentTypeError(f"is nested more than {MAX_NESTING} deep")
    return body
