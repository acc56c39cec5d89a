"""One server's settings with their reasons, in which observed and inferred facts are kept apart."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from redline.lab.io.json_lines import positive_int
from redline.lab.io.redaction import redact
from redline.lab.io.tables import value_text
from redline.spec.settings.declaration import flag

FORMAT_VERSION = 1
ENGINES = {"redline": "Redline", "sglang": "SGLang", "vllm": "vLLM"}


class Finding(NamedTuple):
    """A problem and its remedy. Scripts match on `code`."""

    code: str
    message: str
    remedy: str
    setting: str | None = None


@dataclass(frozen=True)
class Setting:
    """One setting's value in effect, and how it came about."""

    value: Any
    requested: Any  # None if nothing was requested, or if that is not known
    # One of Redline's sources, such as "user" or "derived". It is "unknown" if a log does not show
    # whether the user gave the value.
    source: str
    reason: str = ""
    seen: tuple[str, ...] = ()  # evidence in the log or the server, besides the value
    inferred: bool = False  # True if we concluded the value or the reason ourselves
    remedies: tuple[str, ...] = ()


@dataclass
class Explanation:
    """All that is known about one server's settings.

    One of the `from_` modules builds it, and `sglang_rules.py` refines it. Secrets are hidden
    before they get here, so any of it may be printed.
    """

    label: str
    kind: str  # "server", "log", "command", "script", "unit" or "manifest"
    engine: str
    version: str | None = None
    settings: dict[str, Setting] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # assumptions, and what could not be checked
    unread: list[str] = field(default_factory=list)  # why some of what was asked may be missing
    only_given: bool = False  # the source lists what was given, so a missing flag is a default
    # `findings_of` adds one to these for each setting that was ignored or limited.
    findings: list[Finding] = field(default_factory=list)

    @property
    def observed(self) -> bool:
        """Whether the values are a running server's, rather than a forecast."""
        return self.kind in ("server", "log")

    @property
    def attention_groups(self) -> int:
        """How many groups data-parallel attention divides SGLang's ranks into."""
        by_dp = self.count("dp_size", 1) if self.value("enable_dp_attention") else 1
        return max(self.count("attn_dp_size", 1), by_dp)

    def value(self, name: str, otherwise: Any = None) -> Any:
        value = self.settings[name].value if name in self.settings else None
        return otherwise if value is None else value

    def count(self, name: str, otherwise: int = 0) -> int:
        """Returns a setting's value if that is a positive integer, and `otherwise` if not."""
        return positive_int(self.value(name)) or otherwise

    def change(self, name: str, **changes: Any) -> None:
        before = self.settings.get(name) or Setting(None, None, "default")
        self.settings[name] = replace(before, **changes)

    def infer(self, name: str, reason: str, **changes: Any) -> None:
        """Changes a setting for a reason that we concluded, and that the server did not give."""
        self.change(name, reason=reason, inferred=True, **changes)

    def take_explained(self, entries: Mapping[str, Any], inferred: bool) -> None:
        """Copies the entries in which Redline explains its own settings, as in /server_info."""
        for name, entry in entries.items():
            if isinstance(entry, dict):
                source, reason = str(entry.get("source")), str(entry.get("reason") or "")
                guessed = inferred and source not in ("user", "default")
                value, requested = entry.get("value"), entry.get("requested")
                self.settings[name] = Setting(value, requested, source, reason, inferred=guessed)

    def document(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "source": self.label,
            "kind": self.kind,
            "engine": self.engine,
            "version": self.version,
            "observed": self.observed,
            "settings": {name: asdict(setting) for name, setting in self.settings.items()},
            "environment": redact(self.environment),
            "notes": [*self.unread, *self.notes],
            "complete": not self.unread,
            "findings": [finding._asdict() for finding in findings_of(self)],
        }


def findings_of(explanation: Explanation) -> list[Finding]:
    """Returns the stored findings, plus one for each setting that was ignored or limited."""
    found = list(explanation.findings)
    for name, one in explanation.settings.items():
        remedy = "; ".join(one.remedies)
        remedy = remedy and f"{remedy[0].upper()}{remedy[1:]}."
        if one.source == "ignored":
            is_bare = one.requested is None or isinstance(one.requested, bool)
            asked = "" if is_bare else f" {value_text(one.requested)}"
            message = f"{flag(name, one.requested)}{asked} has no effect: {one.reason}."
            found.append(Finding("no-effect", message, remedy or "Leave the flag out.", name))
        elif one.source == "limited" and (
            one.requested is not None or explanation.engine == "redline"
        ):
            asked = "" if one.requested is None else f", not {value_text(one.requested)}"
            message = f"{flag(name)} is {value_text(one.value)}{asked}: {one.reason}."
            remedy = remedy or "Change what limits it, or leave the flag out."
            found.append(Finding("limited", message, remedy, name))
    return found


def finding_lines(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        yield f"[{finding.code}] {finding.message}"
        yield f"  Remedy: {finding.remedy}"
