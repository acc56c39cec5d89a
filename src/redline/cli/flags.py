"""The settings table as command-line flags."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from redline.spec.errors import SettingError
from redline.spec.kinds import Choice, Integer, JsonObject, Kind, Share, Switch
from redline.spec.settings import TABLE, flag, nearest_name, validate


class OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingError(message)


def parse_settings(argv: Sequence[str], prog: str) -> dict[str, object]:
    """Only what the user gave. Raises SettingError; `--help` prints and exits."""
    given, unknown = _parser(prog).parse_known_args(argv)
    if unknown:
        word = next((word for word in unknown if word.startswith("-")), None)
        if word is None:
            raise SettingError(f"unexpected argument {unknown[0]!r}")
        word = word.partition("=")[0]
        nearest = nearest_name(word.lstrip("-").replace("-", "_"))
        hint = f"did you mean {flag(nearest)}?" if nearest else f"see `{prog} --help`"
        raise SettingError(f"unknown flag {word}; {hint}")
    return validate(vars(given))


def _parser(prog: str) -> OneLineParser:
    parser = OneLineParser(prog=prog, usage="%(prog)s [MODEL] [flags]")
    parser.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model-path.")
    sections = dict.fromkeys(entry.section for entry in TABLE.values())
    groups = {section: parser.add_argument_group(section) for section in sections}
    for name, entry in TABLE.items():
        silent = entry.default is None or isinstance(entry.kind, Switch)
        groups[entry.section].add_argument(
            *map(flag, (name, *entry.aliases)),
            default=None,
            help=entry.help if silent else f"{entry.help} Default: {entry.default}.",
            **_argument_form(entry.kind),
        )
    return parser


def _argument_form(kind: Kind) -> dict[str, Any]:
    match kind:
        case Switch():
            return {"action": "store_true"}
        case Integer():
            return {"type": int, "metavar": "N"}
        case Share():
            return {"type": float, "metavar": "SHARE"}
        case Choice():
            return {"metavar": "|".join(kind.names)}
        case JsonObject():
            return {"metavar": "JSON"}
        case _:
            return {"metavar": "TEXT"}
