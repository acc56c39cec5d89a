"""Lists everything that differs between two sides, and marks what could cause a change in speed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from redline.lab.compare.runs.cases import Case
from redline.lab.compare.runs.series import Series, origin
from redline.lab.explain.sglang_flags import UNREAD
from redline.lab.io.tables import value_text
from redline.lab.records import RunRecord
from redline.lab.setting_roles import INCIDENTAL, setting_role

ONE_SIDED = "only one server has this setting"
_FOLLOWS = "follows from another difference"
_NAMES_OF_MODEL = {"tokenizer_path", "served_model_name"}
_LENGTH_TOLERANCE = 1.05


@dataclass(frozen=True)
class Difference:
    """One thing that has the value `a` on side A, and `b` on the other side."""

    kind: Literal["version", "hardware", "launch", "setting", "workload"]
    name: str
    a: Any
    b: Any
    note: str | None = None
    cause: bool = True  # False if it only follows from another difference, or cannot matter
    no_effect: bool = False  # True if it was requested, but the server runs as before

    @property
    def matters(self) -> bool:
        return self.cause or self.no_effect


def find_differences(a: Series, b: Series, pairs: Sequence[tuple[Case, Case]]) -> list[Difference]:
    """Returns all differences, with the possible causes first."""
    first, second = a.runs[-1], b.runs[-1]
    settings = list(_settings(first, second))
    if a.launch and b.launch:
        settings = _with_launch(a, b, settings)
    found = [*_builds(first, second), *settings, *_workloads(pairs)]
    return sorted(found, key=lambda one: (not one.cause, not one.no_effect, one.note == ONE_SIDED))


def _builds(a: RunRecord, b: RunRecord) -> Iterator[Difference]:
    if a.server_version and b.server_version and a.server_version != b.server_version:
        yield Difference("version", "server", a.server_version, b.server_version)
    if a.client_version != b.client_version:
        clients = [
            f"redline {run.client_version}" if run.client_version else "another client"
            for run in (a, b)
        ]
        yield Difference("version", "client", clients[0], clients[1])
    cards = [", ".join(gpu.name for gpu in run.gpus) for run in (a, b)]
    if all(cards) and cards[0] != cards[1]:
        yield Difference("hardware", "gpus", cards[0], cards[1])


def _settings(a: RunRecord, b: RunRecord) -> Iterator[Difference]:
    first, second = a.server_settings, b.server_settings
    if not ("model_path" in first and "model_path" in second):
        if a.model and b.model and a.model != b.model:
            yield Difference("setting", "model", a.model, b.model)
        if not first or not second:
            return
    new_model = first.get("model_path") != second.get("model_path")
    for name in sorted(first.keys() | second.keys()):
        difference = Difference("setting", name, first.get(name), second.get(name))
        origins = origin(a, name), origin(b, name)
        asked = [one.asked for one in origins]
        comparable = origins[0].explained == origins[1].explained
        chosen = asked[0] != asked[1] if comparable else None
        limits = dict.fromkeys(one.limit for one in origins if one.limit)
        if name not in first or name not in second:
            yield replace(difference, note=ONE_SIDED, cause=False)
        elif difference.a == difference.b:
            if chosen and not setting_role(name):
                note = "; ".join(
                    [f"both run with {value_text(difference.a, missing='null')}", *limits]
                )
                yield _without_effect(replace(difference, a=asked[0], b=asked[1]), note)
        elif role := setting_role(name):
            yield replace(difference, note=role, cause=False)
        elif name in UNREAD or any(one.ignored for one in origins):
            yield _without_effect(difference, "; ".join(limits) or "the server never reads it")
        elif chosen is False or (new_model and name in _NAMES_OF_MODEL):
            yield replace(difference, note="; ".join(limits) or _FOLLOWS, cause=False)
        else:
            yield replace(difference, note="; ".join(limits) or None)


def _with_launch(a: Series, b: Series, settings: list[Difference]) -> list[Difference]:
    """Uses both sides' launch commands: their differences are the causes, and settings follow."""
    by_name = {one.name: one for one in settings}
    changed = any(one.note != INCIDENTAL and not one.no_effect for one in settings)
    reported = a.runs[-1].server_settings.keys() & b.runs[-1].server_settings.keys()
    causes = []
    for part in dict.fromkeys([*a.launch, *b.launch]):
        difference = Difference("launch", part, a.launch.get(part), b.launch.get(part))
        name = part.lstrip("-").replace("-", "_")
        if difference.a == difference.b:
            continue
        if part.startswith("-") and name in by_name and by_name[name].note != ONE_SIDED:
            causes.append(by_name.pop(name))
        elif part.startswith("-") and setting_role(name) == INCIDENTAL:
            causes.append(replace(difference, note=INCIDENTAL, cause=False))
        elif part.startswith("-") and name in reported and not changed:
            value = value_text(a.runs[-1].server_settings[name])
            causes.append(_without_effect(difference, f"both run with {value}"))
        else:
            causes.append(difference)
    if not any(one.cause for one in causes):  # something outside the commands changed
        return causes + list(by_name.values())
    return causes + [
        replace(one, note=one.note or _FOLLOWS, cause=False, no_effect=False)
        for one in by_name.values()
    ]


def _workloads(pairs: Sequence[tuple[Case, Case]]) -> Iterator[Difference]:
    found: dict[str, Difference] = {}
    for a, b in pairs:
        first, second = _asked(a), _asked(b)
        for name in sorted(first.keys() & second.keys()):
            if first[name] != second[name]:
                found.setdefault(name, Difference("workload", name, first[name], second[name]))
    explained = found.keys() - {"backend", "num_prompts", "max_concurrency", "request_rate"}
    for a, b in pairs:
        names = "mean_input_tokens", "mean_output_tokens"
        for name, mine, theirs in zip(names, a.lengths or (), b.lengths or (), strict=False):
            if max(mine, theirs) > min(mine, theirs) * _LENGTH_TOLERANCE:
                note = _FOLLOWS if explained else "as measured"
                difference = Difference("workload", name, round(mine, 1), round(theirs, 1), note)
                found.setdefault(name, replace(difference, cause=not explained))
    yield from found.values()


def _asked(case: Case) -> dict[str, Any]:
    asked = {"max_concurrency": case.load.concurrency, "request_rate": case.load.request_rate}
    if not case.runs[-1].workload:  # bench_serving does not store --num-prompts
        asked["num_prompts"] = max((run.completed or 0) + (run.failed or 0) for run in case.runs)
    seeds = sorted({run.seed for run in case.runs if run.seed is not None})
    return (
        asked | case.traffic | ({"seed": seeds[0] if len(seeds) == 1 else seeds} if seeds else {})
    )


def _without_effect(difference: Difference, note: str) -> Difference:
    return replace(difference, note=note, cause=False, no_effect=True)
