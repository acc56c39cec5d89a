"""The settings table as command-line flags, with SGLang's other flags."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from redline.cli.config_file import read_config
from redline.spec.errors import SettingError
from redline.spec.settings import foreign
from redline.spec.settings.declaration import flag
from redline.spec.settings.kinds import (
    Amount,
    Choice,
    Integer,
    JsonObject,
    Kind,
    Seconds,
    Secrets,
    Share,
    Switch,
    Texts,
)
from redline.spec.settings.table import TABLE
from redline.spec.settings.validation import NAMES, nearest_name, validate

_OWN_FLAGS = {"config": "config", "help": "help"}
# How argparse reads each kind of setting, and each form of SGLang's other flags.
_FORMS: dict[type, dict[str, Any]] = {
    Switch: {"action": "store_true"},
    Integer: {"type": int, "metavar": "N"},
    Share: {"type": float, "metavar": "SHARE"},
    Amount: {"type": float, "metavar": "NUMBER"},
    Seconds: {"type": float, "metavar": "SECONDS"},
    Secrets: {"action": "append", "nargs": "+", "metavar": "KEY"},
    Texts: {"action": "append", "metavar": "A,B"},
    JsonObject: {"metavar": "JSON"},
}
_FOREIGN_FORMS: dict[str, dict[str, Any]] = {
    "nothing": {"action": "store_true"},
    "value": {},
    "values": {"nargs": "*"},
}


class OneLineParser(argparse.ArgumentParser):
    """Raises its errors, which argparse would print after the whole usage text."""

    def error(self, message: str) -> NoReturn:
        raise SettingError(message)


def parse_settings(argv: Sequence[str], prog: str) -> dict[str, object]:
    """Returns the settings that the user gave. Raises SettingError; `--help` prints and exits."""
    words = [part for word in argv for part in _normalized(word, prog)]
    given, unknown = _parser(prog).parse_known_args(words)
    flags = vars(given)
    if unknown:
        if word := next((word for word in unknown if word.startswith("-")), None):
            raise _unknown_flag(word.partition("=")[0], prog)
        if flags["api_key"]:  # the stray word may be a key
            raise SettingError("unexpected argument; a flag's value comes right after the flag")
        raise SettingError(f"unexpected argument {unknown[0]!r}")
    path = flags.pop("config")
    configured = {} if path is None else read_config(path)
    if groups := flags["api_key"]:
        # `--api-key A B` gives two keys, unless B is the only word that could name the model.
        several = next((group for group in groups if len(group) > 1), None)
        if several and not (flags["model"] or flags["model_path"] or "model_path" in configured):
            flags["model"] = several.pop()
        flags["api_key"] = [key for group in groups for key in group]
    return configured | validate(flags)


def _normalized(word: str, prog: str) -> list[str]:
    """argparse reads no further value after `--api-key=A`, so that becomes two words."""
    word = _spelled_out(word, prog) if word.startswith("--") else word
    return word.split("=", 1) if re.match(r"--api-key=[^-]", word) else [word]


def _spelled_out(word: str, prog: str) -> str:
    """Expands a prefix of a flag. If it fits a setting, SGLang's other flags do not compete."""
    written, equals, value = word.partition("=")
    start, names = written[2:].replace("-", "_"), {**NAMES, **_OWN_FLAGS}
    if not start or " " in written:
        return word
    fitting = {start: start} if start in names else {}
    fitting = fitting or {name: alias for alias, name in names.items() if alias.startswith(start)}
    fitting = {name: alias for name, alias in fitting.items() if name in TABLE} or fitting
    if not fitting:
        raise _unknown_flag(written, prog)
    if len(fitting) > 1:
        raise SettingError(f"{written} is ambiguous: {', '.join(map(flag, fitting.values()))}")
    return flag(*fitting.values()) + equals + value


def _unknown_flag(word: str, prog: str) -> SettingError:
    nearest = nearest_name(word.lstrip("-").replace("-", "_"))
    hint = f"did you mean {flag(nearest)}?" if nearest else f"see `{prog} --help`"
    return SettingError(f"unknown flag {word}; {hint}")


def _parser(prog: str) -> OneLineParser:
    parser = OneLineParser(
        prog=prog,
        usage="%(prog)s [MODEL] [flags]",
        epilog="SGLang's other flags are reported as having no effect, or stop the launch if they "
        "would change answers. docs/migrating.md lists them.",
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model-path.")
    parser.add_argument(
        "--config", metavar="FILE", help="Flags as a YAML mapping. The command line overrides them."
    )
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
    for alias, name in NAMES.items():
        if name in foreign.FLAGS:
            form = _FOREIGN_FORMS[foreign.FLAGS[name].takes]
            parser.add_argument(flag(alias), default=None, help=argparse.SUPPRESS, **form)
    return parser


def _argument_form(kind: Kind) -> dict[str, Any]:
    if isinstance(kind, Choice):
        return {"metavar": "|".join(kind.names)}
    return _FORMS.get(type(kind), {"metavar": "TEXT"})
