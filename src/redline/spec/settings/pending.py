"""The working copy of the settings, which `resolve` changes and then freezes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from redline.spec.settings.foreign import foreign
from redline.spec.settings.kinds import Choice
from redline.spec.settings.origins import Origin
from redline.spec.settings.table import TABLE, Settings
from redline.spec.settings.validation import shown, validate


class PendingSettings:
    """Each setting starts as the user's value, or else the table's default.

    The steps of `resolve` change it only through these methods, so that every change has a reason
    that the log and /server_info can show.
    """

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
        """Replaces a value that the model or the hardware cannot meet."""
        if self[name] != value:
            self._values[name] = value
            self._origins[name] = Origin(self.requested.get(name), "limited", reason)

    def restate(self, name: str, value: object, reason: str) -> None:
        """Replaces a value with what it amounts to, such as a total with each DP rank's share."""
        self._values[name] = value
        self._origins[name] = Origin(self.requested.get(name), "derived", reason)

    def fix(self, name: str, value: object, reason: str) -> None:
        """Forces a value. If the user gave another, it is reported as having no effect."""
        if self[name] != value:
            self._values[name] = value
            asked = self.requested.get(name)
            self._origins[name] = Origin(asked, "derived" if asked is None else "ignored", reason)

    def adopt(self, variable: str, name: str, value: object) -> None:
        """Changes a setting as one of SGLang's environment variables asks."""
        self._values[name] = value
        self._origins[name] = Origin(self.requested.get(name), "derived", f"with {variable}")

    def overrule(self, variable: str, reason: str) -> None:
        """Records why one of SGLang's environment variables has no effect."""
        self._origins[variable] = Origin(self.requested[variable], "ignored", reason)

    def reopen(self, name: str) -> None:
        """Turns `auto` into None, for a setting that is decided later in start-up."""
        if self[name] == "auto":
            self._values[name] = None

    def remark(self, name: str, reason: str) -> None:
        """Adds an explanation to a setting, and leaves its value alone."""
        self._origins[name] = replace(self._origins[name], reason=reason)

    def freeze(self) -> Settings:
        return Settings(**self._values, origins=dict(self._origins))
