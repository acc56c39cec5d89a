"""Why each setting has its value, as the log and /server_info say it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from redline.spec.settings.declaration import HIDDEN, flag

Source = Literal["default", "user", "derived", "limited", "ignored"]


@dataclass(frozen=True)
class Origin:
    """Why a setting has its value. /server_info shows this for every setting."""

    requested: Any  # None where the user gave nothing
    source: Source
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Explained:
    """The base of `Settings`: it holds their origins, and `sections/` declares the values."""

    # Has an entry for every setting, and for each other flag or variable that the user gave.
    origins: Mapping[str, Origin] = field(repr=False)

    def __getitem__(self, name: str) -> Any:
        """With this, one function can read both `Settings` and `PendingSettings`."""
        return getattr(self, name)

    def shown(self, name: str) -> Any:
        """The value in effect, unless it is a secret."""
        if entry := self.__dataclass_fields__.get(name):
            value = getattr(self, name)
            return value if entry.repr or value is None else HIDDEN
        return self.origins[name].requested if self.origins[name].source == "user" else None

    def derived(self, name: str, value: Any, reason: str) -> Self:
        """Returns a copy with a value for a setting that `resolve` had to leave open."""
        if value is None or getattr(self, name) is not None:
            return self
        origin = Origin(self.origins[name].requested, "derived", reason)
        return replace(self, **{name: value}, origins={**self.origins, name: origin})

    def probed(self, name: str, value: Any, reason: str) -> Self:
        """Returns a copy with a value measured at start-up, which overrules the user's."""
        asked = self.origins[name].requested
        source: Source = (
            "user" if asked == value else "derived" if asked in (None, "auto") else "limited"
        )
        origins = {**self.origins, name: Origin(asked, source, reason)}
        return replace(self, **{name: value}, origins=origins)

    def explain(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "value": self.shown(name),
                "requested": origin.requested,
                "source": origin.source,
                "reason": origin.reason,
            }
            for name, origin in self.origins.items()
        }

    def differences(self) -> list[str]:
        return describe_differences(self.explain())


def describe_differences(explained: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """One line for each entry of `Explained.explain` that was limited or has no effect."""
    lines = []
    for name, entry in explained.items():
        requested, reason = entry["requested"], entry["reason"]
        if entry["source"] == "ignored":
            asked = flag(name, requested) + ("" if isinstance(requested, bool) else f" {requested}")
            asked = asked if asked.isprintable() else ascii(asked)[1:-1]
            lines.append(f"{asked} has no effect: {reason}")
        elif entry["source"] == "limited":
            asked = "" if requested is None else f", not {requested}"
            value = "off" if entry["value"] is None else entry["value"]
            lines.append(f"{flag(name)} is {value}{asked}: {reason}")
    return lines
