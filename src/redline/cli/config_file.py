"""`--config FILE.yaml`: a mapping of flags, without their dashes, to values."""

from pathlib import Path
from typing import Any

import yaml

from redline.spec.errors import SettingError
from redline.spec.settings.kinds import from_text
from redline.spec.settings.spellings import NAMES, NEGATIONS, kind_of
from redline.spec.settings.validation import BadSettingsError, check

MAX_BYTES = 2**20
_MAX_DEPTH = 32


def read_config(path: str) -> dict[str, Any]:
    """Returns the file's settings under their main names. Raises BadSettingsError."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SettingError(f"the limit is {MAX_BYTES} bytes")
        return _settings(data)
    except BadSettingsError as error:
        raise BadSettingsError(*(f"--config {path}: {text}" for text in error.problems)) from None
    except OSError as error:
        problem = error.strerror
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = f"{line}not valid YAML: {error.problem}"
    except yaml.YAMLError:
        problem = "not text; save it as UTF-8"
    except (SettingError, ValueError) as error:
        problem = str(error)
    raise BadSettingsError(f"--config {path}: {problem}")


def _settings(data: bytes) -> dict[str, Any]:
    _check_shape(data)
    loader = yaml.SafeLoader(data)
    root = loader.get_single_node()
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise SettingError("must hold lines like `port: 30000`")
    given: dict[str, object] = {}
    lines: dict[str, int] = {}
    problems: list[tuple[int, str]] = []
    for key, node in root.value:
        head, dot, keys = str(key.value).lstrip("-").partition(".")
        name, line = head.replace("-", "_") + dot + keys, key.start_mark.line + 1
        try:
            value = _value(loader, name, node)
            if name in given and given[name] != value:
                raise SettingError(f"{key.value} is given twice")
            given[name], lines[name] = value, line
        except SettingError as error:
            problems.append((line, str(error)))
    checked, refused = check(given)
    problems += [(lines[name], text) for name, text in refused]
    if problems:
        raise BadSettingsError(*(f"line {line}: {text}" for line, text in sorted(problems)))
    return checked


def _check_shape(data: bytes) -> None:
    """Runs before the YAML is loaded, since aliases to lists or mappings can expand vastly."""
    depth, collections = 0, set()
    for event in yaml.parse(data, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            collections.add(event.anchor)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise SettingError(f"is nested more than {_MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent) and event.anchor in collections:
            raise SettingError(f"*{event.anchor} may stand only for a single value")


def _value(loader: yaml.SafeLoader, name: str, node: yaml.Node) -> object:
    """A scalar is read by its setting's kind, so `1.10` can be a name and "8" a number."""
    main = NAMES.get(name) or NEGATIONS.get(name, name)
    kind = kind_of(main)
    if isinstance(node, yaml.MappingNode) or "." in main:
        try:
            return loader.construct_object(node, deep=True)
        except (LookupError, AttributeError, TypeError, ValueError):  # such as for `!!int ""`
            raise SettingError("holds a value that does not fit its YAML tag") from None
    if isinstance(node, yaml.SequenceNode):
        return [_text(each) for each in node.value] or None  # vLLM ignores an empty list
    return None if node.tag.endswith(":null") else from_text(kind, _text(node))


def _text(node: yaml.Node) -> str:
    """Joins surrogate pairs. JSON escapes an emoji as one, and PyYAML leaves the two apart."""
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
