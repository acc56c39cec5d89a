"""Reads the fields of a request, so that every refusal names its field."""

import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from redline.spec.errors import RequestError


class Fields:
    """A JSON object from a client, with the path that leads to it in the request.

    Each reader checks a field's type and range, and raises a RequestError that names the field by
    its full path. Null counts as absent.
    """

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, (dict, Mapping)):  # an abstract class is slow to check
            raise mismatch(path or "body", "an object", values)
        self.values: Mapping[str, Any] = values
        self._prefix = f"{path}." if path else ""

    def path(self, name: str) -> str:
        return self._prefix + name

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def spelling(self, *names: str) -> str:
        """Takes one field's names, and returns the first that the client used, or else names[0]."""
        for name in names:
            if self.values.get(name) is not None:
                return name
        return names[0]

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.values.get(name)
        return default if value is None else flag(self.path(name), value)

    def integer(self, name: str, default: int, low: int, high: int) -> int:
        value = self.values.get(name)
        return default if value is None else integer(self.path(name), value, low, high)

    def number(self, name: str, default: float, low: float, high: float) -> float:
        value = self.values.get(name)
        return default if value is None else number(self.path(name), value, low, high)

    def string(self, name: str, default: str = "") -> str:
        value = self.values.get(name)
        return default if value is None else string(self.path(name), value)

    def object(self, name: str) -> "Fields":
        value = self.values.get(name)
        return Fields({} if value is None else value, self.path(name))

    def with_values(self, values: Mapping[str, Any]) -> "Fields":
        return Fields({**self.values, **values}, self._prefix.removesuffix("."))

    def only(self, names: Iterable[str]) -> "Fields":
        values = without_nulls({name: self.get(name) for name in names})
        return Fields(values, self._prefix.removesuffix("."))

    def refuse(self, features: Mapping[str, str]) -> None:
        """Refuses each of these fields that is set. Its value here names the missing feature."""
        for name in features.keys() & self.values.keys():
            if is_set(self.values[name]):
                raise RequestError(self.path(name), f"{features[name]} is not supported")


def mismatch(field: str, wanted: str, value: Any) -> RequestError:
    return RequestError(field, f"must be {wanted}, not {_brief(value)}")


def flag(field: str, value: Any) -> bool:
    if isinstance(value, int | np.bool_) and value in (0, 1):
        return bool(value)
    raise mismatch(field, "true or false", value)


def integer(field: str, value: Any, low: int, high: int) -> int:
    whole = isinstance(value, (int, Integral)) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or not low <= int(value) <= high:
        raise mismatch(field, f"an integer from {low} to {high}", value)
    return int(value)


def number(field: str, value: Any, low: float, high: float) -> float:
    real = isinstance(value, (float, int, Real)) and not isinstance(value, bool)
    if not real or not low <= value <= high:  # NaN fails the comparison too
        raise mismatch(field, f"a number from {low:g} to {high:g}", value)
    return float(value)


def string(field: str, value: Any) -> str:
    if not isinstance(value, str):
        raise mismatch(field, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RequestError(field, "holds a lone surrogate, which is not valid Unicode") from None
    return value


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def sequence(field: str, value: Any, most: int) -> list[Any]:
    if not is_list(value):
        raise mismatch(field, "a list", value)
    if len(value) > most:
        raise RequestError(field, f"has {len(value)} entries, and the limit is {most}")
    return value.tolist() if isinstance(value, np.ndarray) else list(value)


def token_ids(field: str, value: Any, vocab: int, most: int) -> list[int]:
    ids = sequence(field, value, most)
    if {*map(type, ids)} == {int} and min(ids) >= 0 and max(ids) < vocab:
        return ids
    return [integer(f"{field}[{at}]", token, 0, vocab - 1) for at, token in enumerate(ids)]


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def is_set(value: Any) -> bool:
    """Null, false, 0 and "" ask for nothing, and neither does a batch's list of those."""
    members = value if is_list(value) else [value]
    return any(
        bool(each) if isinstance(each, str | int | float | list) else each is not None
        for each in members
    )


def _brief(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int) and value.bit_length() > 128:
        return "so large a number"
    if isinstance(value, Mapping):
        return "an object"
    return "a list" if is_list(value) else reprlib.repr(value)
