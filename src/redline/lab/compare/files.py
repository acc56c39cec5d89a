"""Reads the runs in a user's file, whichever tool wrote it."""

import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from redline.lab.compare.printout import HEADING, read_printouts
from redline.lab.compare.series import Series, configuration, split_series
from redline.lab.compare.stamp import stamp_of
from redline.lab.errors import FileError
from redline.lab.json_lines import read_text
from redline.lab.records import RunRecord, RunWarning, parse_records, to_record
from redline.lab.run_warnings import warnings_from_totals
from redline.lab.server_facts import effective_settings

__all__ = ["RunFile", "find_file", "read_file"]

MAX_RUNS = 5_000
_JSON = re.compile(r"[\s\ufeff]*(\[\s*)?\{")
_DETAILS = ("input_lens", "output_lens", "ttfts", "itls", "generated_texts", "errors")
_NAMED = 8


@dataclass(frozen=True)
class RunFile:
    name: str
    series: list[Series]
    warnings: list[RunWarning]

    def as_side(self) -> tuple[Series, list[RunWarning]]:
        """The runs of the server that was measured last, and what to say about the others."""
        newest = configuration(self.series[-1].runs[-1])
        kept = [series for series in self.series if configuration(series.runs[-1]) == newest]
        side = Series(self.name, [run for series in kept for run in series.runs])
        path = self.name.rpartition("#")[0] or self.name
        choice = f"choose with {path}#TAG or {path}#NUMBER: {_listing(self.series)}"
        if len(kept) < len(self.series):
            message = f"{self.name} holds runs of servers that differ, and only the last counts"
        elif len({series.runs[0].tag for series in kept}) > 1:
            message = f"{self.name} holds several tags, and all count as one server"
        else:
            return side, self.warnings
        return side, [*self.warnings, RunWarning("mixed-runs", f"{message}; {choice}")]


def find_file(text: str) -> tuple[Path, str | None] | None:
    """The file that FILE or FILE#PART names, and the part."""
    cuts = [len(text), *(mark.start() for mark in re.finditer("#", text))]
    for cut in cuts:
        try:
            if cut and (path := Path(text[:cut]).expanduser()).exists():
                return path, text[cut + 1 :] or None
        except (OSError, RuntimeError):  # too long for a name, or an unknown ~user
            continue
    return None


def read_file(text: str) -> RunFile:
    """`text` is a path, or PATH#PART for the series with that tag, label or number."""
    path, part = find_file(text) or (Path(text), None)
    runs, problems = _parse(read_text(path), str(path))
    if not runs:
        raise FileError(f"{path} holds no finished run" + "".join(f"; {p}" for p in problems[:1]))
    if len(runs) > MAX_RUNS:
        raise FileError(f"{path} holds {len(runs):,} runs, and the limit is {MAX_RUNS:,}")
    warnings = [RunWarning("damaged-file", problem) for problem in problems]
    distinct = {msgspec.json.encode(run): run for run in map(_complete, runs)}
    if copies := len(runs) - len(distinct):
        message = f"{path}: left out {copies} exact copies of runs, which would hide the noise"
        warnings.append(RunWarning("copied-runs", message))
    try:
        series = split_series(distinct.values(), str(path))
    except FileError as error:
        raise FileError(f"{path}: {error}") from None
    return RunFile(text, _select(series, part, path) if part else series, warnings)


def _parse(text: str, name: str) -> tuple[list[RunRecord], list[str]]:
    if _JSON.match(text):
        return parse_records(text, name)
    if not HEADING.search(text):
        if not text.strip():
            raise FileError(f"{name} is empty")
        raise FileError(
            f"{name} is neither JSON Lines of runs nor a printout with a 'Serving Benchmark Result'"
        )
    tables, problems = read_printouts(text)
    runs = [to_record(table, f"{name}, the table at line {line}") for line, table in tables]
    return runs, [f"{name}: {problem}; that run was left out" for problem in problems]


def _complete(run: RunRecord) -> RunRecord:
    """Gives bench_serving's runs the settings and warnings that ours are written with."""
    changes: dict[str, object] = dict.fromkeys(_DETAILS)
    if run.failed is None and run.errors:
        run = msgspec.structs.replace(run, failed=sum(map(bool, run.errors)))
    if run.client_version is None and not run.warnings:
        changes["warnings"] = warnings_from_totals(run)
    if run.server_info and not run.server_settings:
        version = run.server_info.get("version")
        changes["server_settings"] = effective_settings(run.server_info)
        changes["server_version"] = run.server_version or (version and str(version)) or None
    return msgspec.structs.replace(run, **changes)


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
