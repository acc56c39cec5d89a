"""Checks what the user asked for against the table, before anything is derived from it."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Any

from redline.spec.errors import SettingError
from redline.spec.settings.declaration import HIDDEN, flag
from redline.spec.settings.foreign import ALIASES, FLAGS, foreign
from redline.spec.settings.kinds import Secrets
from redline.spec.settings.table import TABLE

# Maps every spelling of a setting, or of another SGLang flag, to its main name.
NAMES: Mapping[str, str] = {
    **{alias: name for name, entry in TABLE.items() for alias in (name, *entry.aliases)},
    **{name: name for name in FLAGS},
    **ALIASES,
}


def shown(name: str, value: Any) -> Any:
    secret = name in TABLE and isinstance(TABLE[name].kind, Secrets)
    return HIDDEN if secret and value is not None else value


def nearest_name(unknown: str) -> str | None:
    return next(iter(difflib.get_close_matches(unknown, NAMES, n=1, cutoff=0.7)), None)


def validate(requested: Mapping[str, object]) -> dict[str, Any]:
    """Checks the values, and returns them under their main names. None counts as not given."""
    checked: dict[str, Any] = {}
    for alias, value in requested.items():
        name = NAMES.get(alias, alias)
        if name not in TABLE and not foreign(name):
            nearest = nearest_name(alias)
            hint = f"; did you mean {nearest}?" if nearest else ""
            raise SettingError(f"unknown setting {alias!r}{hint}")
        if value is None:
            continue
        value = _checked(name, value)
        if checked.setdefault(name, value) != value:
            first, second = shown(name, checked[name]), shown(name, value)
            raise SettingError(f"{flag(name)} is given twice: {first!r} and {second!r}")
    return checked


def _checked(name: str, value: object) -> object:
    if entry := foreign(name):
        if entry.takes == "nothing" and not isinstance(value, bool):
            raise SettingError(f"{flag(name)} must be True or False")
        if entry.stops and not entry.holds(value):
            other = f" other than {entry.in_effect}" if entry.in_effect else ""
            raise SettingError(f"{flag(name)}{other} is not supported: {entry.reason}")
        if isinstance(value, list | tuple):
            return " ".join(map(str, value))
        return value if isinstance(value, bool) else str(value)
    try:
        return TABLE[name].kind.check(value)
    except ValueError as wanted:
        given = reprlib.repr(shown(name, value))
        raise SettingError(f"{flag(name)} must be {wanted}, not {given}") from None
