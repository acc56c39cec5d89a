"""Finds the commands that start a server in a command line, a script, a unit or a manifest."""

import itertools
import posixpath
import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from redline.lab.explain.containers import read_containers
from redline.lab.explain.shell import read_commands
from redline.lab.io.redaction import HIDDEN, is_secret_name, redact, redact_line, secrets_in
from redline.spec.errors import SettingError
from redline.spec.settings.spellings import Written, split_flags

_MAX_NESTING = 4  # levels of shells within shells
_MAX_LAUNCHES = 100
_MODULES = {
    "sglang.launch_server": "sglang",
    "redline.launch_server": "redline",
    "vllm.entrypoints.openai.api_server": "vllm",
}
_PROGRAMS = "redline", "sglang", "vllm"
# These commands may mention a server's command line, but start nothing.
_MENTIONS = {"echo", "printf", "pkill", "pgrep", "grep", "kill", "log", ":"}
_SHELLS = re.compile(r"(ba|da|z)?sh|su|runuser|ssh|tmux|screen|eval")
_VARIABLE = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_IMAGE = re.compile(r"/(?:sglang|vllm-openai):v?(\d+\.\d+[\w.]*)")
_VLLM_IMAGE = re.compile(r"\S*vllm/vllm-openai(?:[:@]\S+)?")  # its entry point is the server
# Another image with vLLM in its name starts it too, if the arguments begin with one of `_FIRST`.
_OWN_IMAGE, _FIRST = re.compile(r"(?!-)[^\s=]*vllm[^\s=]*"), ("serve", "--model")
_UNIT = re.compile(r"(?:^|\r)[ \t]*ExecStart[ \t]*=", re.MULTILINE)
_MANIFEST = re.compile(r"""(?:^|\r)[ \t{]*["']?(?:services|apiVersion)["']? *:""", re.MULTILINE)


class Launch(NamedTuple):
    """One command that starts a server, with its secrets hidden."""

    engine: str
    flags: list[Written]  # the first holds the words before any flag, such as the model
    environment: dict[str, str]
    version: str | None  # from a container image's tag


def kind_of_file(text: str) -> str:
    """Tells a systemd unit and a Compose or Kubernetes manifest from a shell script."""
    if text.startswith("#!"):
        return "script"
    return "manifest" if _MANIFEST.search(text) else "unit" if _UNIT.search(text) else "script"


def is_unresolved(value: object) -> bool:
    """Whether a value still holds a shell expansion or a systemd specifier."""
    return isinstance(value, str) and bool(re.search(r"\$[\w{(]|(?<!\S)%[a-zA-Z]\b", value))


def typed(text: str) -> Any:
    """Converts text that is a plain number to an int or a float."""
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d{0,18}\.\d{1,18}", text) else text


def find_launches(text: str) -> list[Launch]:
    text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")
    text = re.sub(r"\\[ \t]+\n", "\\\n", text)  # copied commands often have spaces after \
    read = {"unit": _in_unit, "manifest": _in_manifest}.get(kind_of_file(text), _in_shell)
    found = list(itertools.islice(read(text), _MAX_LAUNCHES + 1))
    if len(found) > _MAX_LAUNCHES:
        raise SettingError(f"it starts more than the limit of {_MAX_LAUNCHES} servers")
    return found or list(_in_unit(text))  # a script may write a unit


def _in_manifest(text: str) -> Iterator[Launch]:
    for command, variables in read_containers(text):
        yield from _in_shell(command, variables)


def _in_unit(text: str) -> Iterator[Launch]:
    lines = [line for line in text.split("\n") if not line.lstrip().startswith(("#", ";"))]
    variables: dict[str, str] = {}
    commands: list[str] = []
    for line in "\n".join(lines).replace("\\\n", " ").split("\n"):
        key, _, value = map(str.strip, line.partition("="))
        if key == "ExecStart":  # an empty ExecStart= clears the earlier ones
            commands = [*commands, value.lstrip("-@:+!")] if value else []
        elif key == "Environment":
            try:
                pairs = [word.partition("=") for word in shlex.split(value)]
            except ValueError:
                raise SettingError(
                    "an Environment= line has a quote that is never closed"
                ) from None
            variables |= {name: HIDDEN if is_secret_name(name) else v for name, _, v in pairs}
    for command in commands:
        yield from _in_shell(command.replace("$$", "$"), variables)


def _in_shell(
    text: str, environment: dict[str, str] | None = None, depth: int = 0
) -> Iterator[Launch]:
    for words, exported in read_commands(text, environment):
        if words[0] in _MENTIONS:
            continue
        engine, at = _program(words)
        if engine:
            own = _assignments(words[:at])
            image = _IMAGE.search(" ".join(words[:at]))
            secrets = secrets_in(shlex.join(words[at:]))  # a variable of any name may hold one
            hidden = {
                name: HIDDEN if value in secrets else redact_line(value, secrets)
                for name, value in redact({**exported, **own}).items()
            }
            yield Launch(engine, _flags(words[at:]), hidden, image and image[1])
        elif any(_SHELLS.fullmatch(posixpath.basename(word)) for word in words):
            image = _IMAGE.search(" ".join(words))
            scripts = [word for word in words if " " in word and any(p in word for p in _PROGRAMS)]
            if scripts and depth >= _MAX_NESTING:
                raise SettingError(f"it nests shells more than {_MAX_NESTING} deep")
            for script in scripts:
                own = _assignments([word for word in words if word != script])
                for launch in _in_shell(script, {**exported, **own}, depth + 1):
                    yield launch._replace(version=launch.version or (image and image[1]))


def _assignments(words: list[str]) -> dict[str, str]:
    """Returns the NAME=VALUE words, as `env` and `docker run -e` take them."""
    return {match[1]: match[2] for match in map(_VARIABLE.fullmatch, words) if match}


def _program(words: list[str]) -> tuple[str | None, int]:
    """Returns the engine that a command starts, and the index of its first argument."""
    for at, word in enumerate(words, 1):
        name = posixpath.basename(word)
        if engine := _MODULES.get(word.removeprefix("-m")):
            return engine, at
        name = "vllm" if name == "vllm.entrypoints.cli.main" else name
        if name in _PROGRAMS and words[at : at + 1] == ["serve"]:
            return name, at + 1
    if "run" in words and not any(word.startswith("--entrypoint") for word in words):
        for at, (word, following) in enumerate(itertools.pairwise([*words, ""]), 1):
            if _VLLM_IMAGE.fullmatch(word) or (_OWN_IMAGE.fullmatch(word) and following in _FIRST):
                return "vllm", at + (following == "serve")
    return None, 0


def _flags(words: list[str]) -> list[Written]:
    def hidden(flag: Written) -> list[str]:
        is_secret = is_secret_name(f"--{flag.name}")
        return [HIDDEN if is_secret else _hidden(word) for word in flag.words]

    return [flag._replace(words=hidden(flag)) for flag in split_flags(words)]


def _hidden(word: str) -> str:
    return redact(word) if word.startswith("{") else redact_line(word)
