"""Splits runs into series. A series is all runs of one server in one configuration."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redline.lab.compare.runs.stamp import Stamp, stamp_of
from redline.lab.records import RunRecord
from redline.lab.setting_roles import setting_role


@dataclass(frozen=True)
class Series:
    label: str
    runs: list[RunRecord] = field(default_factory=list)

    @property
    def stamp(self) -> Stamp | None:
        return stamp_of(self.runs[-1])

    @property
    def launch(self) -> dict[str, str | bool]:
        return stamp.launch if (stamp := self.stamp) else {}


class Origin(NamedTuple):
    """How one setting got its value."""

    asked: Any
    explained: bool = False  # True for Redline, where `asked` is None unless the user set it
    ignored: bool = False
    limit: str | None = None  # why the value differs from the requested one


def origin(run: RunRecord, name: str) -> Origin:
    """Reads Redline's own explanation, or the requested value at the top of SGLang's document."""
    info, value = run.server_info or {}, run.server_settings.get(name)
    entry = info["settings"].get(name) if isinstance(info.get("settings"), dict) else None
    if isinstance(entry, dict) and (source := entry.get("source")):
        limit = str(entry.get("reason")) if source in ("limited", "ignored") else None
        return Origin(entry.get("requested"), True, source == "ignored", limit)
    asked = info.get(name, value)
    limit = None if asked in (None, value) else f"the server turned {asked} into {value}"
    return Origin(asked, limit=limit)


def configuration(run: RunRecord) -> str:
    """Returns a key that is equal for servers with the same setup, even across restarts."""
    stamp = stamp_of(run)
    chosen = {
        name: origin(run, name).asked for name in run.server_settings if not setting_role(name)
    }
    launch = {k: v for k, v in (stamp.launch if stamp else {}).items() if k != "--port"}
    address = None if chosen or launch else run.base_url
    return json.dumps([run.server_version, run.model, address, chosen, launch], sort_keys=True)


def split_series(runs: Iterable[RunRecord], source: str) -> list[Series]:
    """Returns a series for each side of a comparison, and each other tag and configuration."""
    groups: dict[tuple[object, ...], list[RunRecord]] = {}
    for run in runs:
        stamp = stamp_of(run)
        key = (stamp.id, stamp.side) if stamp else (run.tag, configuration(run))
        groups.setdefault(key, []).append(run)
    names = [
        stamp.label if (stamp := stamp_of(group[0])) else group[0].tag or source
        for group in groups.values()
    ]
    counts = Counter(names)
    return [
        Series(f"{name}#{number}" if counts[name] > 1 else name, group)
        for number, (name, group) in enumerate(zip(names, groups.values(), strict=True), 1)
    ]
