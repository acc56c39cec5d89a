"""Reads a launch line: the settings table as flags, with the other flags of SGLang and vLLM.

argparse only prints the help. It would stop at the first bad flag, and it knows no dotted keys.
"""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from redline.cli.config_file import read_config
from redline.spec.settings import kinds
from redline.spec.settings.declaration import flag
from redline.spec.settings.foreign import FLAGS, read_variables
from redline.spec.settings.spellings import (
    NAMES,
    NEGATIONS,
    VLLM_ONLY,
    Written,
    completions,
    kind_of,
    nearest_name,
    own_flag,
    spellings_of,
    split_flags,
)
from redline.spec.settings.table import TABLE
from redline.spec.settings.validation import MAX_PROBLEMS, BadSettingsError, check, overridden
from redline.spec.settings.vllm_flags import VLLM_FLAGS, VLLM_LINE, Translated

# These flags take several words, and the last of those may be the model's name instead.
_SEVERAL = "api_key", "served_model_name", "served_model_aliases"
_MOST_CHOICES = 12  # the error for an ambiguous prefix lists so many flags
_METAVARS: dict[type, str] = {
    kinds.Integer: "N",
    kinds.Share: "SHARE",
    kinds.Seconds: "SECONDS",
    kinds.Amount: "X",
    kinds.Secrets: "KEY",
    kinds.Texts: "A,B",
    kinds.JsonObject: "JSON",
}


def parse_settings(
    argv: Sequence[str], prog: str, environment: Mapping[str, str] | None = None
) -> dict[str, object]:
    """Returns the settings that the user gave: flags over the config file over the variables.

    Raises BadSettingsError with every problem in all three. `--help` prints and exits.
    """
    line = _CommandLine(prog)
    for written in split_flags(argv):
        if len(line.problems) < MAX_PROBLEMS:
            line.read(written)
    configured: dict[str, Any] = {}
    try:
        if (path := line.given.pop("config", None)) is not None:
            configured = read_config(path)
    except BadSettingsError as error:
        line.problems += error.problems
    line.place_model(is_configured="model_path" in configured)
    flagged, bad_flags = check(line.given)
    variables, bad_variables = check(read_variables(environment or {}))
    if problems := [*line.problems, *(one.message for one in (*bad_flags, *bad_variables))]:
        raise BadSettingsError(*problems)
    requested = overridden(variables, configured, flagged)
    if vllms := [flag(name) for name in requested if name in VLLM_ONLY] + line.short:
        requested[VLLM_LINE] = Translated(vllms[0])
    return requested


class _CommandLine:
    """Reads the flags one by one. `given` then holds their values, not yet checked."""

    def __init__(self, prog: str) -> None:
        self.given: dict[str, Any] = {}
        self.problems: list[str] = []
        self.short: list[str] = []  # the flags with one dash, which only vLLM has
        self._prog = prog
        self._loose: list[str] = []  # words that belong to no flag
        self._spare: tuple[str, int] | None = None  # the place of a word that may be the model
        self._after_secret = self._has_secret = False

    def read(self, written: Written) -> None:
        if not written.name:
            self._loose += written.words
            return
        if not written.text.startswith("--"):
            self.short.append(written.text)
        head, dot, keys = written.name.partition(".")
        if own_flag(head) == "help":
            _help_parser(self._prog).parse_args(["--help"])
        spelling = self._spelled_out(head, written)
        name = NAMES.get(spelling or "") or NEGATIONS.get(spelling or "", spelling)
        self._after_secret = isinstance(kind_of(name or ""), kinds.Secrets)
        self._has_secret |= self._after_secret
        if name:  # the words after an unknown flag are taken to be its values
            self._take(name + dot + keys, written, is_negated=spelling in NEGATIONS)

    def _spelled_out(self, start: str, written: Written) -> str | None:
        fitting = completions(start)
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            listed = [*map(flag, fitting[:_MOST_CHOICES]), *["..."] * bool(fitting[_MOST_CHOICES:])]
            self.problems.append(f"{written.text} is ambiguous: {', '.join(listed)}")
        elif self._after_secret and start.startswith("-"):  # the word may be a key
            self.problems.append("a key that starts with a dash must follow an equals sign")
        else:
            nearest = nearest_name(start.lstrip("-").replace("-", "_"))
            hint = f"did you mean {flag(nearest)}?" if nearest else f"see `{self._prog} --help`"
            self.problems.append(f"unknown flag {written.text[:80]}; {hint}")
        return None

    def _take(self, name: str, written: Written, is_negated: bool) -> None:
        """A flag that is repeated keeps its last value, unless it takes a list."""
        kind, words = kind_of(name), written.words
        used = 1
        if isinstance(kind, kinds.Switch):
            used = int(written.attached)
            value = kinds.from_text(kind, words[0]) if used else True
            self.given[name] = value != is_negated if isinstance(value, bool) else value
        elif name in FLAGS and FLAGS[name].takes == "values":
            self.given[name], used = words, len(words)
        elif not words:
            self.problems.append(f"{written.text} needs a value")
        elif "." in name:
            value = kinds.json_from_text(name, words[0])
            earlier = self.given.get(name) if name.endswith("+") else None
            self.given[name] = earlier + value if earlier else value
        elif name in _SEVERAL:
            if name == "served_model_name" or name not in self.given:
                self.given[name] = []
            self.given[name] += words
            used = len(words)
            if words[1:] and not self._spare:
                self._spare = name, len(self.given[name]) - 1
        elif isinstance(kind, kinds.Texts):
            self.given.setdefault(name, []).append(words[0])
        else:
            self.given[name] = kinds.from_text(kind, words[0])
        self._loose += words[used:]

    def place_model(self, is_configured: bool) -> None:
        """`--api-key A B` gives two keys, unless B is the only word that could name the model."""
        if self._loose:
            self.given["model"] = self._loose.pop(0)
        elif self._spare and not (is_configured or "model_path" in self.given):
            name, index = self._spare
            if 0 < index < len(self.given[name]):
                self.given["model"] = self.given[name].pop(index)
        if self._loose and self._has_secret:  # a stray word may be a key
            self.problems.append("unexpected argument; a flag's value comes right after the flag")
        else:
            self.problems += [f"unexpected argument {word[:80]!r}" for word in self._loose]


def _help_parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        usage="%(prog)s [MODEL] [flags]",
        epilog="--no-NAME turns a switch off, --NAME.KEY VALUE gives one key of JSON, and 128k is "
        "128000, where 128K is 131072. The other flags of SGLang and vLLM are reported as having "
        "no effect, or stop the launch if they would change answers. docs/migrating.md lists them.",
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model-path.")
    parser.add_argument(
        "--config", metavar="FILE", help="Flags as a YAML mapping. The command line overrides them."
    )
    sections = dict.fromkeys(entry.section for entry in TABLE.values())
    groups = {section: parser.add_argument_group(section) for section in sections}
    for name, entry in TABLE.items():
        silent = entry.default is None or isinstance(entry.kind, kinds.Switch)
        help = entry.help if silent else f"{entry.help} Default: {entry.default}."
        groups[entry.section].add_argument(*spellings_of(name), help=help, **_form(entry.kind))
    group = parser.add_argument_group("vLLM's flags, and what they stand for")
    for name, other in VLLM_FLAGS.items():
        group.add_argument(*spellings_of(name), help=other.help, **_form(other.kind))
    return parser


def _form(kind: kinds.Kind) -> dict[str, Any]:
    if isinstance(kind, kinds.Switch):
        return {"action": "store_true"}
    if isinstance(kind, kinds.Choice):
        return {"metavar": "|".join(kind.names)}
    return {"metavar": _METAVARS.get(type(kind), "TEXT")}
