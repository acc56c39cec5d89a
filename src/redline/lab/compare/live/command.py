"""Parses a command that starts a server, and makes its variants for `--vary`."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from redline.lab.compare.criteria import MAX_SIDES
from redline.lab.io.redaction import HIDDEN, is_secret_name, redact, secrets_in
from redline.spec.errors import SettingError

PORT_MARK = "{port}"
_VALUE_MARK = "{value}"
_MAX_SETTINGS = 4096

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(?==|$)")
_OPERATOR = re.compile(r"&&?|\|\|?|;|\d?>.*|<|&>.*")
_SWITCH = {"on": True, "true": True, "off": False, "false": False}
_NAMED_VALUE = re.compile(r"(?<![\w-])(?=([\w.-]+)(?:=|(?<=\w) +(?!-))['\"]?([^\s'\";]+))")
_BARE = re.compile(r"\"[^\"]*\"|[\[\]{},]")


@dataclass(frozen=True)
class Command:
    """A launch command as its words and its leading NAME=VALUE variables.

    It may hold secrets, so only `shown` and `parts` may be printed or stored.
    """

    words: tuple[str, ...]
    variables: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Command":
        """Splits the text into words as a shell does, but expands nothing."""
        try:
            words = shlex.split(re.sub(r"\\\r?\n", "", text))
        except ValueError as error:
            raise SettingError(f"cannot read a launch command: {str(error).lower()}") from None
        if operator := next(filter(_OPERATOR.fullmatch, words), None):
            raise SettingError(
                f"a launch command runs without a shell, so {operator!r} would not work; "
                "leave it out, or wrap the command in bash -c '...'"
            )
        variables = {}
        while words and _ASSIGNMENT.match(words[0]):
            name, _, value = words.pop(0).partition("=")
            variables[name] = value
        if not words:
            raise SettingError("a launch command names no program")
        return cls(tuple(words), tuple(variables.items()))

    def value_of(self, flag: str) -> str | None:
        """Returns the flag's last value. It also looks inside a quoted script."""
        found = re.findall(rf"(?<!\S){re.escape(flag)}[=\s]+(\S+)", " ".join(self.words))
        return found[-1].strip("'\";") if found else None

    def holds(self, mark: str) -> bool:
        return any(mark in word for word in (*self.words, *dict(self.variables).values()))

    def filled(self, mark: str, value: str) -> "Command":
        return Command(
            tuple(word.replace(mark, value) for word in self.words),
            tuple((name, text.replace(mark, value)) for name, text in self.variables),
        )

    @property
    def takes_flags(self) -> bool:
        """Whether a flag can be appended. After `sh -c SCRIPT`, the server would never see it."""
        return not re.fullmatch(r"(\S*/)?(ba|da|z)?sh -\w*c", " ".join(self.words[-3:-1]))

    @property
    def secrets(self) -> list[str]:
        line = " ".join(self.words)
        found = _NAMED_VALUE.findall(line) + list(self.variables)
        return [value for name, value in found if is_secret_name(name)] + secrets_in(line)

    @property
    def shown(self) -> str:
        """The command as it would be typed, with its secrets hidden."""
        hidden = self._hidden()
        assignments = [f"{name}={shlex.quote(value)}" for name, value in hidden.variables]
        return " ".join([*assignments, shlex.join(hidden.words)])

    @property
    def parts(self) -> dict[str, str | bool]:
        """The command as a mapping from variables and flags to values, with secrets hidden.

        The words before the first flag are under "program", and a flag without a value maps to
        True.
        """
        hidden = self._hidden()
        values = {name: [value] for name, value in hidden.variables}
        for flag, words in hidden._groups():  # a flag may repeat, as docker's -e does
            values.setdefault(flag or "program", []).extend(_values(flag, words))
        return {name: " ".join(words) if words else True for name, words in values.items()}

    def _hidden(self) -> "Command":
        secrets = self.secrets

        def hide(word: str) -> str:
            for secret in filter(None, secrets):
                word = re.sub(rf"(?<![^\s='\"]){re.escape(secret)}(?![^\s'\";])", HIDDEN, word)
            return redact(word, secrets)

        words = list(map(hide, self.words))
        for index, word in enumerate(self.words[:-1]):  # a secret with spaces is one word
            if _FLAG.fullmatch(word) and is_secret_name(word) and self.words[index + 1][:2] != "--":
                words[index + 1] = HIDDEN
        return Command(tuple(words), tuple((name, hide(value)) for name, value in self.variables))

    def _groups(self) -> list[tuple[str, list[str]]]:
        """Splits the words before each flag. The first group is the program, with the flag ""."""
        groups = [("", [self.words[0]])]
        for word in self.words[1:]:
            # In `python -m package`, the -m belongs to the program's name.
            if (flag := _FLAG.match(word)) and (word != "-m" or len(groups) > 1):
                groups.append((flag[0], []))
            groups[-1][1].append(word)
        return groups


def grid(command: Command, specifications: Sequence[str]) -> dict[tuple[str, ...], Command]:
    """Returns one command for each combination of values, keyed by a label for each value."""
    labels = [list(vary(command, specification)) for specification in specifications]
    if len({each[0].partition("=")[0] for each in labels}) < len(labels):
        raise SettingError("--vary names a flag twice; list all its values in one")
    if (count := math.prod(map(len, labels))) > _MAX_SETTINGS:
        raise SettingError(f"--vary gives {count:,} settings, and the limit is {_MAX_SETTINGS:,}")
    commands: dict[tuple[str, ...], Command] = {(): command}
    for specification in specifications:
        commands = {
            (*chosen, label): variant
            for chosen, base in commands.items()
            for label, variant in vary(base, specification).items()
        }
    return commands


def vary(command: Command, specification: str) -> dict[str, Command]:
    """Returns one command for each value in FLAG=a,b,c, keyed by a label that names the value."""
    name, _, listed = specification.partition("=")
    values = _split_values(listed)
    if not _FLAG.fullmatch(flag := name if name.startswith("-") else f"--{name}") or "" in values:
        raise SettingError("--vary takes FLAG=a,b,c, such as --vary max-running-requests=8,32")
    if not 2 <= len(values) <= MAX_SIDES:
        raise SettingError(f"--vary takes 2 to {MAX_SIDES} values, not {len(values)}")
    if len(set(values)) < len(values):
        raise SettingError("--vary names a value twice")
    if is_secret_name(name):
        raise SettingError(f"--vary would show the values of {name}, which is a secret")
    if mark := next(filter(command.holds, (f"{{{name}}}", _VALUE_MARK)), None):
        return {f"{name}={redact(value)}": command.filled(mark, value) for value in values}
    if _VARIABLE.fullmatch(name):
        return {
            f"{name}={redact(value)}": replace(
                command, variables=tuple((dict(command.variables) | {name: value}).items())
            )
            for value in values
        }
    if not command.takes_flags:
        raise SettingError(f"--vary cannot add a flag to a shell's script; put {{{name}}} in it")
    groups = command._groups()
    if not name.startswith("-") and flag not in dict(groups):
        flag = flag.replace("_", "-")
    takes_value = bool(_values(flag, dict(groups).get(flag, [])))
    is_switch = not takes_value and all(value.lower() in _SWITCH for value in values)
    return {
        f"{flag}={redact(value)}": _with_flag(
            command, flag, _SWITCH[value.lower()] if is_switch else value
        )
        for value in values
    }


def _with_flag(command: Command, flag: str, value: str | bool) -> Command:
    """Sets a flag's value. True adds it as a switch, and False removes it."""
    words: list[str] = []
    for name, group in command._groups():
        if name != flag:
            words += group
        else:  # keep the words after the flag's value, which may be the model's name
            words += group[1 if "=" in group[0] else 2 :]
    if value:
        words += [flag] if value is True else [flag, value]
    return replace(command, words=tuple(words))


def _values(flag: str, group: list[str]) -> list[str]:
    if not flag or not group:
        return group
    _, equals, attached = group[0].partition("=")
    return [attached, *group[1:]] if equals else group[1:]


def _split_values(listed: str) -> list[str]:
    """Splits at commas, except those inside a JSON value."""
    values, start, depth = [], 0, 0
    for mark in _BARE.finditer(listed):
        depth += (mark[0] in ("[", "{")) - (mark[0] in ("]", "}"))
        if mark[0] == "," and depth == 0:
            values.append(listed[start : mark.start()].strip())
            start = mark.end()
    return [*values, listed[start:].strip()]
