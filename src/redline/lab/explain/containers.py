"""Turns each container of a Compose or Kubernetes file into an equivalent `docker run`."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

import yaml

from redline.lab.io.redaction import HIDDEN, is_secret_name
from redline.spec.errors import SettingError

_MAX_EXPANDED = 2**22  # characters, with each alias counted in full
_NODE_SIZE = 16
_COMPOSE_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^{}]*)|:?\?[^{}]*)?\}|\$(\w+)")


def read_containers(text: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each container's command line and variables."""
    left, found = _MAX_EXPANDED, list[dict[str, Any]]()

    def spend(text: str) -> str:
        nonlocal left
        if (left := left - _NODE_SIZE - len(text)) < 0:
            raise SettingError(f"it expands to more than {_MAX_EXPANDED >> 20} MiB")
        return text

    def plain(node: Any) -> Any:
        """Copies a node with its `<<` keys merged, and collects the containers in it."""
        spend(node if isinstance(node, str) else "")
        if not isinstance(node, dict):
            return list(map(plain, node)) if isinstance(node, list) else node
        own = {key: plain(value) for key, value in node.items()}
        for base in merged if isinstance(merged := own.pop("<<", []), list) else [merged]:
            own = base | own
        listed = own.get("containers"), [own.get("container")], [own.get("mainContainer")]
        found.extend(one for each in listed if each for one in each if isinstance(one, dict))
        return own

    try:
        for document in map(plain, yaml.load_all(text, yaml.BaseLoader)):  # all scalars stay text
            if isinstance(document, dict) and isinstance(document.get("services"), dict):
                yield from (_service(one) for one in document["services"].values() if one)
        for container in found:
            variables: dict[str, str] = {}

            def filled(word: str, known: dict[str, str] = variables) -> str:
                return re.sub(r"\$\((\w+)\)", lambda name: spend(known.get(name[1], name[0])), word)

            for entry in container.get("env") or ():
                value = "$(valueFrom)" if "valueFrom" in entry else filled(entry.get("value", ""))
                variables[entry["name"]] = _shown(entry["name"], value)
            parts = (list(map(filled, _words(container.get(key)))) for key in ("command", "args"))
            yield _docker_run(container.get("image", ""), *parts), variables
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = mark.line + 1 if (mark := error.context_mark or error.problem_mark) else 1
        problem = "render the template first" if "{{" in text else error.problem
        raise SettingError(f"line {line} is not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError, AttributeError, KeyError, TypeError, ValueError):
        raise SettingError("a container's command or variables are not well formed") from None


def _service(service: dict[str, Any]) -> tuple[str, dict[str, str]]:
    given = service.get("environment") or {}
    if isinstance(given, list):
        given = {name: value for name, _, value in (entry.partition("=") for entry in given)}
    variables = {name: _shown(name, _interpolated(value)) for name, value in given.items()}
    parts = (
        _words(_interpolated(part) if isinstance(part, str) else list(map(_interpolated, part)))
        for part in (service.get("entrypoint", ""), service.get("command", ""))
    )
    return _docker_run(_interpolated(service.get("image", "")), *parts), variables


def _interpolated(text: str) -> str:
    """Compose fills in the host's variables, not the container's, so only defaults are known."""

    def filled(match: re.Match[str]) -> str:
        name = match[1] or match[3]
        return f"$\1host:{name}\2" if match[2] is None else _shown(name, match[2])

    # Until the end, control codes stand for `$$` and our own braces, so that no pass expands them.
    text = text.replace("$$", "\0")
    for _ in range(3):  # a default may hold another variable
        text = _COMPOSE_VARIABLE.sub(filled, text)
    return text.translate({0: "$", 1: "{", 2: "}"})


def _shown(name: str, value: str) -> str:
    return HIDDEN if value and is_secret_name(name) else value


def _words(part: str | list[str] | None) -> list[str]:
    return shlex.split(part) if isinstance(part, str) else part or []


def _docker_run(image: str, entrypoint: list[str], arguments: list[str]) -> str:
    cleared = ["--entrypoint="] * bool(entrypoint)
    return shlex.join(["docker", "run", *cleared, image, *entrypoint, *arguments])
