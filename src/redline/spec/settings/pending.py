"""The working copy of the settings, which `resolve` changes and then freezes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from redline.spec.settings.declaration import flag
from redline.spec.settings.foreign import foreign
from redline.spec.settings.kinds import Choice
from redline.spec.settings.origins import Origin, Source
from redline.spec.settings.table import TABLE, Settings
from redline.spec.settings.validation import shown, validate
from redline.spec.settings.vllm_flags import VLLM_FLAGS, VLLM_LINE, VLLM_PORT, Translated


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
        self._set_by: dict[str, str] = {}  # the vLLM flag that gave a setting its value
        for name, value in self.requested.items():
            entry = foreign(name)
            if isinstance(value, Translated):
                self._take_translated(name, value)
            elif entry and not entry.holds(value):
                self._origins[name] = Origin(value, "ignored", entry.reason)
            else:
                self._origins[name] = Origin(shown(name, value), "user")

    def _take_translated(self, name: str, translated: Translated) -> None:
        if name == VLLM_LINE:
            self._take_vllm_defaults(translated.given)
        for setting, value in translated.settings.items():
            if self.requested.get(setting) == value:  # otherwise a later source overrode it
                self._set_by[setting] = name
        for part, (asked, reason) in translated.ignored.items():
            self._origins[part] = Origin(asked, "ignored", reason)

    def _take_vllm_defaults(self, example: str) -> None:
        """Takes vLLM's default port, but only warns about its host, which exposes the server."""
        if "port" not in self.requested:
            self.restate("port", VLLM_PORT, f"vLLM's default, because {example} is vLLM's flag")
        if "host" not in self.requested:
            reason = "vLLM would listen on every address; for that, give --host 0.0.0.0"
            self._origins["host"] = Origin(None, "limited", reason)

    def vllm_value(self, name: str) -> Any:
        """The value given to one of vLLM's flags, or None."""
        translated = self.requested.get(name)
        return translated and translated.given

    def translate(self, vllm_name: str, name: str, value: object) -> None:
        """Requests a setting for one of vLLM's flags, unless the user gave the setting itself."""
        if name in self.requested:
            self.overrule(vllm_name, f"{flag(name)} is given")
            return
        self.requested[name] = self._values[name] = value
        self._origins[name], self._set_by[name] = Origin(value, "user"), vllm_name

    def spelling(self, name: str) -> str:
        """The name of the flag with which the user gave a setting."""
        return self._set_by.get(name, name)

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

    def restate(self, name: str, value: object, reason: str, source: Source = "derived") -> None:
        """Replaces a value with what it amounts to, such as a total with each DP rank's share."""
        self._values[name] = value
        self._origins[name] = Origin(self.requested.get(name), source, reason)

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

    def overrule(self, name: str, reason: str) -> None:
        """Records why an environment variable, or one of vLLM's flags, has no effect."""
        asked = self.vllm_value(name) if name in VLLM_FLAGS else self.requested[name]
        self._origins[name] = Origin(asked, "ignored", reason)

    def reopen(self, name: str) -> None:
        """Turns `auto` into None, for a setting that is decided later in start-up."""
        if self[name] == "auto":
            self._values[name] = None

    def remark(self, name: str, reason: str) -> None:
        """Adds an explanation to a setting, and leaves its value alone."""
        self._origins[name] = replace(self._origins[name], reason=reason)

    def freeze(self) -> Settings:
        origins = dict(self._origins)
        for name, vllm_name in self._set_by.items():
            reasons = origins[name].reason, f"set by {flag(vllm_name, self.vllm_value(vllm_name))}"
            origins[name] = replace(origins[name], reason="; ".join(filter(None, reasons)))
        return Settings(**self._values, origins=origins)
