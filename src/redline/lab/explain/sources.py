"""Decides whether a source is a URL, a command, a log or a script, and explains its settings."""

import contextlib
import os
import re
from collections.abc import Iterator

from redline.lab.client.target import is_address
from redline.lab.errors import FileError
from redline.lab.explain.explanation import Explanation
from redline.lab.explain.from_launch import Assumptions, explain_launch
from redline.lab.explain.from_log import explain_start
from redline.lab.explain.launch import find_launches, kind_of_file
from redline.lab.io.redaction import redact_line
from redline.lab.io.tables import counted
from redline.lab.logs.lines import Lines
from redline.lab.logs.reader import LogReader, NotALogError
from redline.spec.errors import SettingError

_MAX_SCRIPT = 2**20  # characters
_STARTERS = "`redline serve`, `sglang serve`, `vllm serve` or `python -m sglang.launch_server`"
# A launch is only partly known if its file holds one of these.
_GAPS = {
    r"^[ \t-]*(?:source |\. |EnvironmentFile=|(?:env_file|envFrom|extends|include):)": (
        "The files that it takes variables from are not read."
    ),
    r"^[ \t]*(?:if|case|for|while) ": (
        "Conditions are not tested: a variable has the last value given to it."
    ),
    r"\$\{?[@*]": "The flags that its caller may add are not known.",
}


class _Kept(Lines):
    """Lines that also keep the start of the text, since a pipe cannot be reread as a script."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.kept: list[str] = []
        self.size = 0

    def __iter__(self) -> Iterator[str]:
        for line in super().__iter__():
            self.size += len(line)
            if self.size <= _MAX_SCRIPT:
                self.kept.append(line)
            yield line


def read_source(text: str, assumed: Assumptions) -> Explanation:
    """Explains a URL, a launch command or a file. FILE#N picks the Nth start or launch in it."""
    path, _, part = text.rpartition("#")
    if text == "-" or os.path.exists(os.path.expanduser(text)):
        return _read_file(text, None, assumed)
    if re.fullmatch(r"\d{1,9}", part) and (path == "-" or os.path.exists(os.path.expanduser(path))):
        return _read_file(path, int(part), assumed)
    if is_address(text):
        # This is imported late, so that only a URL pays for loading the HTTP client.
        from redline.lab.explain.from_server import explain_server

        return explain_server(text.strip(), assumed)
    if len(text.split()) < 2:
        raise FileError(f"{redact_line(text)!r} is not a file, a URL or a launch command")
    if explanation := _read_launch("the command", "command", text, None, assumed):
        return explanation
    raise SettingError(f"that is not a file, and as a command it has no {_STARTERS}")


def _read_file(path: str, number: int | None, assumed: Assumptions) -> Explanation:
    lines, log = _Kept(path), LogReader()
    with contextlib.suppress(NotALogError):
        log.read(lines)
    starts = [start for start in log.starts if start.arguments or start.limits]
    text = "".join(lines.kept)
    if not lines.size:
        raise FileError(f"{lines.name} is empty")
    # A script may quote a log in its comments, and a log may echo its command.
    is_log = any(start.arguments or start.has_served for start in log.starts)
    kind = kind_of_file(text)
    if text.startswith("#!") or kind == "unit" or not is_log:
        if lines.size <= _MAX_SCRIPT:
            if explanation := _read_launch(lines.name, kind, text, number, assumed):
                return explanation
        elif not log.start.engine:
            limit = f"{_MAX_SCRIPT >> 20} MiB"
            raise FileError(f"{lines.name} is not a server's log, and a script's limit is {limit}")
    if not starts:
        if log.start.engine:
            raise FileError(f"{lines.name} lacks the lines of start-up that hold the settings")
        if kind == "manifest":
            raise FileError(f"{lines.name} has no container whose command is {_STARTERS}")
        raise FileError(f"{lines.name} is neither a server's log nor a script with {_STARTERS}")
    chosen = [start for start in starts if number in (None, start.number)]
    if not chosen:
        numbers = f"{starts[0].number} to {starts[-1].number}"
        raise FileError(f"{lines.name} has no settings for start {number}; choose from {numbers}")
    label = lines.name + (f"#{number}" if number else "")
    explanation = explain_start(label, chosen[-1], assumed.gpu, assumed.sglang_version)
    if number is None and log.start.number > 1:
        count = f"start {chosen[-1].number} of {log.start.number}"
        explanation.unread.append(f"This is {count}; {path}#N chooses another.")
    if log.damage:
        explanation.unread.append(f"In this file, {log.damage}.")
    return explanation


def _read_launch(
    label: str, kind: str, text: str, number: int | None, assumed: Assumptions
) -> Explanation | None:
    if not re.search("redline|sglang|vllm", text):
        return None
    try:
        launches = find_launches(text)
    except SettingError as error:
        raise FileError(f"{label} cannot be read as a {kind}: {error}") from None
    if not launches:
        return None
    if number is not None and not 1 <= number <= len(launches):
        raise FileError(f"{label} starts {counted(len(launches), 'server')}, so has no #{number}")
    launch = launches[(number or len(launches)) - 1]
    explanation = explain_launch(label + (f"#{number}" if number else ""), kind, launch, assumed)
    if number is None and len(launches) > 1:
        choice = f"; {label}#N chooses another" * (kind != "command")
        explanation.unread.append(f"This is the last of {len(launches)} launches{choice}.")
    explanation.unread += [gap for mark, gap in _GAPS.items() if re.search(mark, text, re.M)]
    return explanation
