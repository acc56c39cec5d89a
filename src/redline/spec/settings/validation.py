"""Checks what the user asked for against the table, before anything is derived from it."""

import contextlib
import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from redline.spec.errors import SettingError
from redline.spec.settings.declaration import HIDDEN, flag
from redline.spec.settings.foreign import Foreign, foreign
from redline.spec.settings.kinds import JsonObject, Secrets, from_text
from redline.spec.settings.spellings import NAMES, NEGATIONS, kind_of, nearest_name
from redline.spec.settings.table import TABLE
from redline.spec.settings.vllm_flags import VLLM_FLAGS, Translated, Unsupported

MAX_PROBLEMS = 30  # an error names no more than this
_MAX_KEYS = 32  # in one dotted name


class Problem(NamedTuple):
    name: str  # as it was given
    message: str


class BadSettingsError(SettingError):
    """Everything that is wrong with a launch, so that the user can correct it all at once."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems[:MAX_PROBLEMS]

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        count = f"{len(self.problems)}{' or more' * (len(self.problems) == MAX_PROBLEMS)}"
        listed = (f"({number}) {text}" for number, text in enumerate(self.problems, 1))
        return f"{count} problems: {'  '.join(listed)}"


def shown(name: str, value: Any) -> Any:
    return HIDDEN if isinstance(kind_of(name), Secrets) and value is not None else value


def validate(requested: Mapping[str, object]) -> dict[str, Any]:
    """Checks the values, and returns them under their main names. None counts as not given.

    vLLM's flags come back as the settings that they stand for, and as `Translated` under their own
    names. Validating the result again changes nothing.
    """
    checked, problems = check(requested)
    if problems:
        raise BadSettingsError(*(problem.message for problem in problems))
    return checked


def check(requested: Mapping[str, object]) -> tuple[dict[str, Any], list[Problem]]:
    """As `validate`, but returns what is right, and the problems with the rest."""
    checker = _Checker()
    for alias, name, value in checker.gathered(requested):
        if len(checker.problems) < MAX_PROBLEMS:
            checker.take(alias, name, value)
    return checker.checked, checker.problems


def overridden(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Joins validated sources. A later one overrides the earlier ones, in any spelling."""
    joined: dict[str, Any] = {}
    for source in sources:
        for name in source:
            if name in VLLM_FLAGS and (decided := VLLM_FLAGS[name].decides):
                joined.pop(decided, None)
            if isinstance(earlier := joined.get(name), Translated):
                for setting, value in earlier.settings.items():
                    if joined.get(setting) == value:
                        del joined[setting]
        joined |= source
    return joined


class _Checker:
    """Collects the checked values of one source, and what is wrong with the others."""

    def __init__(self) -> None:
        self.checked: dict[str, Any] = {}
        self.problems: list[Problem] = []
        self._set_by: dict[str, str] = {}  # the flag that gave each setting its value

    def gathered(self, requested: Mapping[str, object]) -> Iterable[tuple[str, str, object]]:
        """Each name as given, its main name and its value. Dotted keys join their flag's JSON."""
        plain: list[tuple[str, str, object]] = []
        dotted: dict[str, list[tuple[str, list[str], object]]] = {}
        for alias, value in requested.items():
            head, dot, rest = alias.partition(".")
            name, *keys = (NAMES.get(head, head) + dot + rest).split(".")
            if keys and kind_of(name):
                dotted.setdefault(name, []).append((alias, keys, value))
            elif alias in NEGATIONS:
                value = not value if isinstance(value, bool) else value
                plain.append((alias, NEGATIONS[alias], value))
            elif name == "served_model_name" and isinstance(value, list | tuple) and value:
                plain += [
                    (alias, name, value[0]),
                    (alias, "served_model_aliases", value[1:] or None),
                ]
            else:
                plain.append((alias, name, value))
        for alias, name, value in plain:
            if name in dotted and value is not None:
                value = self._with_keys(name, value, dotted.pop(name))
            yield alias, name, value
        for name, entries in dotted.items():
            yield entries[0][0], name, self._with_keys(name, {}, entries)

    def _with_keys(
        self, name: str, whole: object, entries: Sequence[tuple[str, list[str], object]]
    ) -> object:
        if not (isinstance(kind_of(name), JsonObject) or foreign(name)):
            self._refuse(entries[0][0], f"{flag(name)} takes no JSON, and so no dotted keys")
            return None
        try:
            document = json.loads(JsonObject().check(whole))
        except ValueError:
            return whole  # `take` says what is wrong with it
        for alias, keys, value in entries:
            if len(keys) > _MAX_KEYS or not all(keys):
                self._refuse(alias, f"{flag(name)} needs 1 to {_MAX_KEYS} keys between its dots")
                continue
            holder = document
            for key in keys[:-1]:
                if not isinstance(holder.get(key), dict):
                    holder[key] = {}
                holder = holder[key]
            key = keys[-1].removesuffix("+")  # `key+` appends to a list
            if key != keys[-1] and isinstance(holder.get(key), list) and isinstance(value, list):
                value = holder[key] + value
            holder[key] = value
        return document

    def take(self, alias: str, name: str, value: object) -> None:
        if isinstance(value, Translated):
            self.checked[name] = value
        elif not kind_of(name) and not foreign(name):
            nearest = nearest_name(alias)
            hint = f"; did you mean {nearest}?" if nearest else ""
            self._refuse(alias, f"unknown setting {alias[:80]!r}{hint}")
        elif value is not None:
            try:
                if name in VLLM_FLAGS:
                    self._translate(alias, name, value)
                else:
                    self._set(name, _checked(name, value), name)
            except SettingError as error:
                self._refuse(alias, str(error))

    def _translate(self, alias: str, name: str, value: object) -> None:
        entry = VLLM_FLAGS[name]
        given = _checked(name, from_text(entry.kind, value) if isinstance(value, str) else value)
        earlier = self.checked.get(name)
        if earlier and earlier.given != given:
            raise SettingError(f"{flag(name)} is given twice")
        keys = json.loads(given) if isinstance(entry.kind, JsonObject) else {}
        settings, ignored = {}, {}
        for key, meaning in sorted(entry.translate(given).items()) if entry.translate else ():
            if not isinstance(meaning, Unsupported):
                try:
                    settings[key] = _checked(key, meaning)
                except SettingError as error:
                    raise SettingError(f"{flag(name)}: {error}") from None
                self._set(key, settings[key], name)
                continue
            part = f"{name}.{key}" if key or key in keys else name
            if meaning.stops:
                self._refuse(alias, f"{flag(part)} is not supported: {meaning.reason}")
            asked = keys.get(key, shown(name, given))
            ignored[part] = asked if isinstance(asked, str) else json.dumps(asked), meaning.reason
        self.checked[name] = Translated(given, settings, ignored)

    def _set(self, name: str, value: object, by: str) -> None:
        earlier, earlier_by = (
            self.checked.setdefault(name, value),
            self._set_by.setdefault(name, by),
        )
        if earlier != value:
            first, second = (reprlib.repr(shown(name, each)) for each in (earlier, value))
            flags = f", by {flag(earlier_by)} and {flag(by)}" * (earlier_by != by)
            raise SettingError(f"{flag(name)} is given twice{flags}: {first} and {second}")

    def _refuse(self, alias: str, message: str) -> None:
        self.problems.append(Problem(alias, message))


def _checked(name: str, value: object) -> Any:
    if entry := foreign(name):
        return _checked_foreign(name, entry, value)
    try:
        return (TABLE.get(name) or VLLM_FLAGS[name]).kind.check(value)
    except ValueError as wanted:
        given = reprlib.repr(shown(name, value))
        raise SettingError(f"{flag(name)} must be {wanted}, not {given}") from None


def _checked_foreign(name: str, entry: Foreign, value: object) -> object:
    if entry.takes == "nothing" and not isinstance(value, bool):
        raise SettingError(f"{flag(name)} must be True or False")
    if entry.stops and not entry.holds(value):
        other = f" other than {' or '.join(entry.in_effect)}" * bool(entry.in_effect)
        asked = flag(name, value) if entry.takes == "nothing" else flag(name) + other
        raise SettingError(f"{asked} is not supported: {entry.reason}")
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    if isinstance(value, dict):
        with contextlib.suppress(ValueError):
            return JsonObject().check(value)
    return value if isinstance(value, bool) else str(value)
