"""The argument parser that every command but `serve` starts from. It imports no settings table."""

import argparse
import difflib
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from redline.lab.io.redaction import redact
from redline.spec.errors import SettingError


class CommandParser(argparse.ArgumentParser):
    """Raises its errors in one line, which argparse would print after the whole usage text."""

    def __init__(self, name: str, about: str, has_json: bool = True, **options: Any) -> None:
        super().__init__(prog=f"redline {name}", description=about, **options)
        if has_json:
            self.add_argument("--json", action="store_true", help="print the result as JSON")

    def error(self, message: str) -> NoReturn:
        raise SettingError(redact(message))

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Flags may come between the other arguments.

        An error never quotes an unknown flag's value, which may be a key.
        """
        args, unknown = self.parse_known_intermixed_args(argv)
        if not unknown:
            return args
        word = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
        if word is None:
            self.error(f"unexpected argument {redact(unknown[0])!r}")
        known = re.findall(r"--[a-z][\w-]+", self.format_help())
        nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.7)
        hint = f"did you mean {nearest[0]}?" if nearest else f"see `{self.prog} --help`"
        raise SettingError(f"unknown flag {word}; {hint}")
