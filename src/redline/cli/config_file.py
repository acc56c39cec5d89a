"""`--config FILE.yaml`: a mapping of flags, without their dashes, to values."""

from pathlib import Path
from typing import Any

import yaml

from redline.spec.errors import SettingError
from redline.spec.settings.foreign import FLAGS
from redline.spec.settings.kinds import Amount, Integer, JsonObject, Seconds, Share, Switch
from redline.spec.settings.table import TABLE
from redline.spec.settings.validation import NAMES, validate

MAX_BYTES = 2**20
_MAX_DEPTH = 32
_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def read_config(path: str) -> dict[str, Any]:
    """Returns the file's settings under their main names. Raises SettingError."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SettingError(f"the limit is {MAX_BYTES} bytes")
        return _settings(data)
    except OSError as error:
        problem = error.strerror
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = f"{line}not valid YAML: {error.problem}"
    except yaml.YAMLError:
        problem = "not text; save it as UTF-8"
    except (SettingError, ValueError) as error:
        problem = str(error)
    raise SettingError(f"--config {path}: {problem}")


def _settings(data: bytes) -> dict[str, Any]:
    _check_shape(data)
    loader = yaml.SafeLoader(data)
    root = loader.get_single_node()
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise SettingError("must hold lines like `port: 30000`")
    found: dict[str, Any] = {}
    for key, node in root.value:
        try:
            name = str(key.value).lstrip("-").replace("-", "_")
            value = _value(loader, NAMES.get(name, name), node)
            for main, checked in validate({name: value}).items():
                if found.setdefault(main, checked) != checked:
                    raise SettingError(f"{key.value} is given twice")
        except SettingError as error:
            raise SettingError(f"line {key.start_mark.line + 1}: {error}") from None
    return found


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
    kind = TABLE[name].kind if name in TABLE else None
    if isinstance(node, yaml.SequenceNode):
        return [str(each.value) for each in node.value]
    if isinstance(node, yaml.MappingNode):
        try:
            value = loader.construct_object(node, deep=True)
        except (LookupError, AttributeError, TypeError, ValueError):  # such as for `!!int ""`
            raise SettingError("holds a value that does not fit its YAML tag") from None
        return value if isinstance(kind, JsonObject) else str(value)
    text = node.value
    if node.tag.endswith(":null"):
        return None
    if isinstance(kind, Switch) or (name in FLAGS and FLAGS[name].takes == "nothing"):
        return _WORDS.get(text.lower(), text)
    try:
        if isinstance(kind, Integer | Share | Seconds | Amount):
            return int(text) if isinstance(kind, Integer) else float(text)
    except ValueError:
        pass  # `validate` says what was wanted
    return text
