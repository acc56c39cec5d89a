"""Reads the runs in a user's file: our records, or another client's JSON or printouts."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from redline.lab.bench.run_warnings import warnings_from_totals
from redline.lab.client.server_facts import effective_settings
from redline.lab.compare.runs.cases import mean_lengths, measure, traffic_of
from redline.lab.compare.runs.printout import EXCERPT, HEADING, read_printouts
from redline.lab.compare.runs.series import Series, configuration, split_series
from redline.lab.compare.runs.stamp import stamp_of
from redline.lab.errors import FileError
from redline.lab.io.json_lines import read_text
from redline.lab.records import RunRecord, RunWarning, parse_records, to_record

_MAX_RUNS = 5_000
_JSON = re.compile(r"[\s\ufeff]*(\[\s*)?\{")
_DETAILS = ("input_lens", "output_lens", "ttfts", "itls", "generated_texts", "errors")
_PER_USER = "total_output_tokens", "completed", "mean_e2e_latency_ms"
_NAMED = 8


@dataclass(frozen=True)
class RunFile:
    """The runs of one file, split into series. `part` is what followed # in its name."""

    name: str
    part: str | None
    series: list[Series]
    warnings: list[RunWarning]

    def as_side(self) -> tuple[Series, list[RunWarning]]:
        """Returns the runs of the last server configuration, with a warning if there are others."""
        newest = configuration(self.series[-1].runs[-1])
        kept = [series for series in self.series if configuration(series.runs[-1]) == newest]
        label = f"{self.name}#{self.part}" if self.part else self.name
        side = Series(label, [run for series in kept for run in series.runs])
        choice = f"choose with {self.name}#TAG or {self.name}#NUMBER"
        choice += "" if self.part else f": {_listing(self.series)}"
        if len(kept) < len(self.series):
            message = f"{label} holds runs of servers that differ, and only the last counts"
        elif len({series.runs[0].tag for series in kept}) > 1:
            message = f"{label} holds several tags, and all count as one server"
        else:
            return side, self.warnings
        return side, [*self.warnings, RunWarning("mixed-runs", f"{message}; {choice}")]


def find_file(text: str) -> tuple[Path, str | None] | None:
    """Splits FILE or FILE#PART into the path and the part. Returns None if no such file exists."""
    cuts = [len(text), *(mark.start() for mark in re.finditer("#", text))]
    for cut in cuts:
        try:
            if cut and (path := Path(text[:cut]).expanduser()).exists():
                return path, text[cut + 1 :] or None
        except (OSError, RuntimeError):  # the text is too long for a path, or has an unknown ~user
            continue
    return None


def read_file(text: str, name: str | None = None) -> RunFile:
    """Reads PATH, or with PATH#PART only the series that has that tag, label or number.

    Labels and warnings call the file `name`, if one is given. Errors always give its path.
    """
    path, part = find_file(text) or (Path(text), None)
    shown = name or str(path)
    runs, problems = _parse(read_text(path), str(path))
    if not runs:
        raise FileError(f"{path} holds no finished run" + "".join(f"; {p}" for p in problems[:1]))
    if len(runs) > _MAX_RUNS:
        raise FileError(f"{path} holds {len(runs):,} runs, and the limit is {_MAX_RUNS:,}")
    warnings = [
        RunWarning("damaged-file", problem.replace(str(path), shown, 1)) for problem in problems
    ]
    distinct = {msgspec.json.encode(run): run for run in map(_complete, runs)}
    if copies := len(runs) - len(distinct):
        message = f"{shown}: left out {copies} exact copies of runs, which would hide the noise"
        warnings.append(RunWarning("copied-runs", message))
    try:
        series = split_series(distinct.values(), shown)
    except FileError as error:
        raise FileError(f"{path}: {error}") from None
    return RunFile(shown, part, _select(series, part, path) if part else series, warnings)


def short_names(texts: Sequence[str]) -> list[str]:
    """Returns the paths relative to their common folder, since a report is read elsewhere."""
    paths = [os.path.abspath((find_file(text) or (text,))[0]) for text in texts]
    folder = os.path.commonpath(list(map(os.path.dirname, paths)))
    return [os.path.relpath(path, folder) for path in paths]


def _parse(text: str, name: str) -> tuple[list[RunRecord], list[str]]:
    if _JSON.match(text):
        return parse_records(text, name)
    is_excerpt = not HEADING.search(text)
    if is_excerpt and not EXCERPT.search(text):
        if not text.strip():
            raise FileError(f"{name} is empty")
        if '"completed"' in text:  # the JSON reader's error names the bad line
            return parse_records(text, name)
        raise FileError(
            f"{name} is neither JSON Lines of runs nor a printout with a 'Serving Benchmark Result'"
        )
    tables, problems = read_printouts(text)
    runs = [to_record(one, f"{name}, the table at line {at}", is_excerpt) for at, one in tables]
    return runs, [f"{name}: {problem}; that run was left out" for problem in problems]


def _complete(run: RunRecord) -> RunRecord:
    """Derives for another client's run the figures, settings and warnings that ours store."""
    changes: dict[str, object] = dict.fromkeys(_DETAILS)
    if run.failed is None and run.errors:
        run = msgspec.structs.replace(run, failed=sum(map(bool, run.errors)))
    tokens, count, latency = (measure(run, name) for name in _PER_USER)
    if run.per_user_throughput is None and tokens and count and latency:
        changes["per_user_throughput"] = tokens / count / latency * 1000
    if run.client_version is None and not run.warnings:
        changes["warnings"] = warnings_from_totals(run) + _drawn_lengths(run)
    if run.server_info and not run.server_settings:
        version = run.server_info.get("version")
        changes["server_settings"] = effective_settings(run.server_info)
        changes["server_version"] = run.server_version or (version and str(version)) or None
    return msgspec.structs.replace(run, **changes)


def _drawn_lengths(run: RunRecord) -> list[RunWarning]:
    """Warns where bench_serving's default range ratio of 0 halved the requested lengths."""
    asked, lengths = measure(run, "random_output_len"), mean_lengths([run])
    if traffic_of(run).get("random_range_ratio") != 0 or not asked or not lengths:
        return []
    message = (
        f"Replies averaged {lengths[1]:,.0f} tokens, not {asked:,}: bench_serving draws each "
        "length from 1 up to the one given, unless it has --random-range-ratio 1."
    )
    return [RunWarning("short-outputs", message)] if lengths[1] < 0.9 * asked else []


def _select(series: list[Series], part: str, path: Path) -> list[Series]:
    def names(one: Series) -> tuple[str | None, ...]:
        stamp = stamp_of(one.runs[0])
        return one.runs[0].tag, one.label, stamp.label if stamp else None

    named = [one for one in series if part in names(one)]
    numbered = [one for number, one in enumerate(series, 1) if part == str(number)]
    if chosen := named or numbered:
        return chosen
    raise FileError(f"{path} has no part {part!r}; it has {_listing(series)}")


def _listing(series: list[Series]) -> str:
    items = []
    for number, one in enumerate(series, 1):
        version = one.runs[-1].server_version
        items.append(f"{number} ({one.label}{f', version {version}' if version else ''})")
    return ", ".join(["..."] * (len(items) > _NAMED) + items[-_NAMED:])
