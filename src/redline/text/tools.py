"""A tool that a model may call, and the types that its schema gives to unquoted arguments."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

NAME = re.compile(r'[^\s<>"\\]{0,256}')  # what every syntax can write

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template has them
_MAX_SUBSCHEMAS = 256  # that are read to find one argument's types


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema, which may be malformed
    strict: bool = False

    @property
    def properties(self) -> Mapping[str, Any]:
        found = self.follow(self.parameters).get("properties")
        return found if isinstance(found, dict) else {}

    def follow(self, schema: Any) -> Mapping[str, Any]:
        """The schema, with what its local `$ref` points at."""
        if not isinstance(schema, Mapping):
            return {}
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#"):
            return schema
        target: Any = self.parameters
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        own = {key: value for key, value in schema.items() if key != "$ref"}
        return {**target, **own} if isinstance(target, Mapping) else own

    def alternatives(self, key: str) -> list[Mapping[str, Any]]:
        """The argument's schema, with its references and unions spelled out."""
        found, waiting = [], [self.properties.get(key)]
        for _ in range(_MAX_SUBSCHEMAS):
            if not waiting:
                break
            schema = self.follow(waiting.pop())
            unions = (schema.get(word) for word in ("anyOf", "oneOf", "allOf"))
            members = [each for union in unions if isinstance(union, list) for each in union]
            if "$ref" in schema and str(schema["$ref"]).startswith("#"):
                waiting.append(schema)
            elif members and not types_of(schema):
                waiting += members
            else:
                found.append(schema)
        return found

    def types(self, key: str) -> set[str]:
        """Empty where the schema does not say. Integers count as numbers."""
        return {name for schema in self.alternatives(key) for name in types_of(schema)}


def choices_of(schema: Mapping[str, Any]) -> list[Any] | None:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else None


def types_of(schema: Mapping[str, Any]) -> set[str]:
    if choices := choices_of(schema):
        return {_TYPE_NAMES[type(choice)] for choice in choices}
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    return {"number" if name == "integer" else name for name in names if isinstance(name, str)}


def typed_value(text: str, types: set[str]) -> str:
    """An unquoted argument as JSON. It stays a string unless it reads as another allowed type."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        found = _TYPE_NAMES[type(json.loads(literal, parse_constant=_refuse))]
    except (ValueError, RecursionError):
        found = None
    if found and ("string" not in types or (found != "string" and found in types)):
        return literal
    return json.dumps(text, ensure_ascii=False)


def _refuse(constant: str) -> None:
    raise ValueError(constant)
