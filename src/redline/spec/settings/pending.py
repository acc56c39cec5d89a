"""Settings on their way from requested to resolved."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from redline.spec.settings.foreign import foreign
from redline.spec.settings.kinds import Choice
from redline.spec.settings.table import TABLE, Origin, Settings, shown, validate


class PendingSettings:
    """Each setting starts as the user's value or the table's default. Changes carry a reason."""

    def __init__(self, requested: Mapping[str, object]) -> None:
        self.requested = validate(requested)
        self._values = {
            name: self.requested.get(name, entry.default) for name, entry in TABLE.items()
        }
        self._origins = dict.fromkeys(TABLE, Origin(None, "default"))
        for name, value in self.requested.items():
            entry = foreign(name)
            if entry and not entry.holds(value):
                self._origins[name] = Origin(value, "ignored", entry.reason)
            else:
                self._origins[name] = Origin(shown(name, value), "user")

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def derive(self, name: str, value: object, reason: str) -> None:
        """Gives a value to a setting that was left open."""
        # Only a choice has an `auto`. Elsewhere it is a name like any other.
        if self[name] is None or (self[name] == "auto" and isinstance(TABLE[name].kind, Choice)):
            self._values[name] = value
            self._origins[name] = Origin(self.requested.get(name), "derived", reason)

    def limit(self, name: str, value: object, reason: str) -> None:
        if self[name] != value:
            self._values[name] = value
            self._origins[name] = Origin(self.requested.get(name), "limited", reason)

    def divide(self, name: str, share: object, reason: str) -> None:
        """What was asked of the whole server becomes the share of each part."""
        self._values[name] = share
        self._origins[name] = Origin(self.requested.get(name), "derived", reason)

    def fix(self, name: str, value: object, reason: str) -> None:
        """Sets a value in which the user has no say."""
        if self[name] != value:
            self._values[name] = value
            asked = self.requested.get(name)
            self._origins[name] = Origin(asked, "derived" if asked is None else "ignored", reason)

    def adopt(self, variable: str, name: str, value: object) -> None:
        """Changes a setting as one of SGLang's environment variables asks."""
        self._values[name] = value
        self._origins[name] = Origin(self.requested.get(name), "derived", f"with {variable}")

    def overrule(self, variable: str, reason: str) -> None:
        """Says why one of those variables has no effect."""
        self._origins[variable] = Origin(self.requested[variable], "ignored", reason)

    def reopen(self, name: str) -> None:
        """`auto` leaves the setting to `Settings.derived`."""
        if self[name] == "auto":
            self._values[name] = None

    def remark(self, name: str, reason: str) -> None:
        """Says what follows from a value that stands as it is."""
        self._origins[name] = replace(self._origins[name], reason=reason)

    def freeze(self) -> Settings:
        return Settings(**self._values, origins=dict(self._origins))
