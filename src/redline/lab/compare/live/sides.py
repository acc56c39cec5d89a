"""Reads the arguments of `redline compare`, each of which is a URL, a command or a file."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from redline.lab.client.target import is_address
from redline.lab.compare.comparison import letter, recorded_comparisons
from redline.lab.compare.criteria import MAX_SIDES, Criteria
from redline.lab.compare.live.command import Command, grid
from redline.lab.compare.runs.files import find_file, read_file
from redline.lab.compare.runs.series import Series
from redline.lab.records import RunWarning
from redline.spec.errors import SettingError

_PROGRAM_STARTS = (b"#!", b"\x7fELF")


class Address(NamedTuple):
    url: str


class Launch(NamedTuple):
    label: str
    command: Command
    values: tuple[str, ...] = ()  # a label for its value of each --vary


Side = Address | Launch | Series


class Sides(NamedTuple):
    sides: Sequence[Side]
    warnings: list[RunWarning]
    criteria: Criteria = Criteria()  # the recorded ones, when a file's comparison is judged again


def read_sides(texts: Sequence[str], varied: Sequence[str]) -> Sides:
    """Reads the files and checks the commands, but starts and contacts no server."""
    named = name_sides(texts)
    if varied:
        if len(named) != 1 or not isinstance(named[0], Launch):
            raise SettingError("--vary takes one launch command, in quotes, and no other side")
        settings = grid(named[0].command, varied).items()
        return Sides([Launch(" ".join(values), one, values) for values, one in settings], [])
    if len(named) == 1:
        if not isinstance(named[0], str):
            raise SettingError("name a second side, or give a launch command with --vary")
        return _within_file(named[0])
    sides: list[Side] = []
    warnings = []
    for one in named:
        if isinstance(one, str):
            series, found = read_file(one).as_side()
            sides.append(series)
            warnings += [warning for warning in found if warning not in warnings]
        else:
            sides.append(one)
    return Sides(sides, warnings)


def name_sides(texts: Sequence[str]) -> list[str | Address | Launch]:
    """Tells the arguments' kinds apart. The name of a file stays as it is."""
    if len(texts) > MAX_SIDES:
        raise SettingError(f"a comparison takes at most {MAX_SIDES} sides, not {len(texts)}")
    named = [_classify(text, letter(index)) for index, text in enumerate(texts)]
    commands = [one for one in named if isinstance(one, Command)]
    return [
        Launch(_label(one, commands), one) if isinstance(one, Command) else one for one in named
    ]


def _classify(text: str, side: str) -> str | Address | Command:
    if found := find_file(text):
        return Command((os.path.abspath(found[0]),)) if _is_program(found[0]) else text
    if is_address(text):
        return Address(text)
    if len(text.split()) < 2:  # a mistyped file name must not run a program of that name
        raise SettingError(
            f"{side}: there is no file {text!r}, nor is it a URL or a quoted launch command"
        )
    command = Command.parse(text)
    path = dict(command.variables).get("PATH")
    if not shutil.which(os.path.expanduser(command.words[0]), path=path):
        raise SettingError(
            f"{side} is not a file or a URL, and there is no program {command.words[0]!r} to launch"
        )
    return command


def _is_program(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK | os.X_OK):
        return False
    with path.open("rb") as file:
        return file.read(4).startswith(_PROGRAM_STARTS)


def _label(command: Command, commands: Sequence[Command]) -> str:
    """Labels a command by the parts that differ from the other commands."""
    every, mine = [one.parts for one in commands], command.parts
    names = dict.fromkeys(name for parts in every for name in parts if name != "--port")
    words = []
    for name in names:
        value = mine.get(name)
        if any(parts.get(name) != value for parts in every):
            plain = str(value) if name == "program" else f"{name}={value}"
            words.append(f"no {name}" if value is None else name if value is True else plain)
    return " ".join(words) or command.shown


def _within_file(text: str) -> Sides:
    """Returns the sides of the file's last comparison, or else all its series."""
    file = read_file(text)
    if recorded := recorded_comparisons(file.series) if file.series[-1].stamp else []:
        sides, criteria = recorded[-1]
        return Sides(sides, file.warnings, criteria)
    plain = [series for series in file.series if not series.stamp]
    candidates = plain if len(plain) > 1 else file.series
    if len(candidates) < 2:
        raise SettingError(f"{text} holds the runs of one server only; name a second side")
    return Sides(candidates, file.warnings)
