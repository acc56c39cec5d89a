"""`redline compare`: say whether server B is better than server A, and how sure that is."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec

from redline.cli import load_flags
from redline.cli.parser import CommandParser
from redline.cli.values import seconds
from redline.lab.bench.sweep import SweepRequest, plan_sweep
from redline.lab.client.target import Target
from redline.lab.client.workload import Workload, check_ranges
from redline.lab.compare.criteria import DEFAULT_METRICS, METRICS, Criteria
from redline.lab.io.json_lines import read_text
from redline.lab.io.redaction import printable
from redline.lab.io.tables import counted, print_note, print_sections, print_text, print_utf8
from redline.lab.records import (
    FORMAT_VERSION,
    RunRecord,
    RunWarning,
    append_record,
    check_appendable,
    parse_records,
)
from redline.spec.errors import RedlineError, SettingError

# The modules that import SciPy or the HTTP client are imported late, to keep --help quick.
if TYPE_CHECKING:
    from redline.lab.compare.comparison import Comparison
    from redline.lab.compare.live.rounds import Rounds
    from redline.lab.compare.live.sides import Side

_STATUS = {"better": 0, "same": 0, "worse": 1, "inconclusive": 3}
_MAX_ROUNDS = 1000
_FOR_FILES_TOO = ("sides", "vary", "metric", "margin", "confidence", "json")


def _parser() -> CommandParser:
    parser = CommandParser(
        "compare",
        "Compare each side with A. Live sides run in turns on the same prompts. "
        "Exits with 0 for better or same, 1 if a row is worse, and 3 if inconclusive.",
        usage="%(prog)s A B [C ...] [flags]\n"
        "       %(prog)s 'LAUNCH COMMAND' --vary FLAG=a,b,c [--vary ...] [flags]\n"
        "       %(prog)s FILE [flags]",
    )
    kinds = "a URL, a quoted launch command, or runs as FILE or FILE#TAG, ours or bench_serving's"
    parser.add_argument("sides", nargs="*", metavar="SIDE", help=kinds)
    add = parser.add_argument_group("verdicts").add_argument
    metrics = f"a list, or all; the first decides (default: {', '.join(DEFAULT_METRICS)})"
    add("--metric", action="append", metavar="NAMES", help=metrics)
    add("--margin", type=_share, metavar="P", help="the most that is 'same' (default: 2%%)")
    add("--confidence", type=_share, metavar="P", help="of all intervals at once (default: 95%%)")

    add = parser.add_argument_group("live sides").add_argument
    rounds = "runs of each side (default: 4, then 8 or 16 while inconclusive)"
    add("--rounds", "--repeats", type=int, metavar="N", help=rounds)
    vary = (
        "run one launch command with each value; FLAG=off,on for a switch, and upper case for an "
        "environment variable. Several make a search for the best setting"
    )
    add("--vary", action="append", metavar="FLAG=a,b,c", help=vary)
    add("--budget", type=seconds, metavar="TIME", help="for all the runs, like 2h")
    load_flags.add_launch_flags(add)
    load_flags.add_records_flags(add)
    load_flags.add_load_flags(parser)
    return parser


def main(argv: list[str]) -> int:
    args = _parse(argv)
    asked = _criteria(args, Criteria())

    from redline.lab.compare.comparison import compare
    from redline.lab.compare.live.sides import read_sides
    from redline.lab.compare.runs.series import Series

    sides, warnings, recorded = read_sides(args.sides, args.vary or ())
    files = [side for side in sides if isinstance(side, Series)]
    if len(files) == len(sides):
        unused = sorted(vars(args).keys() - _FOR_FILES_TOO)
        load_flags.note_unused(args, unused, ": every side is a file")
        comparison = compare(files, _criteria(args, recorded))
        if not comparison.rows:
            reasons = [one.message for one in comparison.warnings if one.code == "unmatched-runs"]
            raise SettingError(f"the sides have no load in common. {' '.join(reasons[:2])}")
        return _conclude(args, comparison, warnings, None)

    return _compare_live(args, sides, load_flags.read_request(args), asked, warnings)


def _parse(argv: list[str]) -> argparse.Namespace:
    words = list(argv)
    for index in reversed(range(len(words) - 1)):  # argparse would read --FLAG=a,b as a flag
        if words[index] == "--vary" and "=" in words[index + 1]:
            words[index : index + 2] = [f"--vary={words[index + 1]}"]
    args = _parser().parse(words)
    if not args.sides:
        raise SettingError("name two sides, as in `redline compare URL URL`; see --help")
    check_ranges(args, {"rounds": (1, _MAX_ROUNDS), "budget": (1, math.inf)})
    return args


def _share(text: str) -> float:
    """Parses a percentage. "5%", "5" and "0.05" all give 0.05."""
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"takes a percentage like 5%, not {text!r}") from None
    return number / 100 if "%" in text or number >= 1 else number


def _criteria(args: argparse.Namespace, base: Criteria) -> Criteria:
    names = " ".join(args.metric or ()).replace(",", " ").split()
    names = [each for name in names for each in (METRICS if name == "all" else [name])]
    return Criteria(
        metrics=tuple(dict.fromkeys(names)) or base.metrics,
        margin=base.margin if args.margin is None else args.margin,
        confidence=base.confidence if args.confidence is None else args.confidence,
        looks=base.looks,
    )


def _compare_live(
    args: argparse.Namespace,
    sides: Sequence["Side"],
    request: SweepRequest,
    criteria: Criteria,
    warnings: list[RunWarning],
) -> int:
    """Runs the rounds or the search. After an error or Ctrl-C, it shows what has finished."""
    from redline.lab.compare.comparison import compare
    from redline.lab.compare.live.outcome import describe
    from redline.lab.compare.live.rounds import DEFAULT_STOPS
    from redline.lab.compare.live.search import Search
    from redline.lab.compare.live.sides import Launch
    from redline.lab.compare.runs.series import Series

    path = args.output_file or load_flags.DEFAULT_RECORDS
    check_appendable(path, args.server_log)
    stops = (args.rounds,) if args.rounds else DEFAULT_STOPS
    criteria = msgspec.structs.replace(criteria, looks=len(stops))
    kept: list[RunRecord] = []
    rounds = _rounds(args, sides, request, criteria, path, kept)
    search = None
    if len(args.vary or ()) > 1:
        rounds.earlier = parse_records(read_text(path), str(path))[0] if path.is_file() else ()
        asked = args.backend, args.model, args.served_model_name, args.tag
        search = Search([one for one in sides if isinstance(one, Launch)], rounds, request, asked)
    stopped: BaseException | None = None
    try:
        (search or rounds).run(stops)
    except (KeyboardInterrupt, RedlineError) as error:
        stopped = error
    final = search.final if search else rounds
    comparison = compare(final.series if final else [Series("")], rounds.criteria)
    warnings = warnings + rounds.warnings
    if stopped:
        cause = str(stopped) or "Interrupted"
        warnings.append(RunWarning("stopped-early", f"{cause}. These are the runs that finished."))
    if search and search.trials:
        found, sections = describe(search, comparison)
        if not args.json:
            print_sections(sections)
            print_text("")
        if args.json or comparison.rows:
            _conclude(args, comparison, warnings, path, search=found)
        status = 0 if found["best"] else _STATUS["inconclusive"]
    elif comparison.rows or not stopped:
        status = _conclude(args, comparison, warnings, path)
    if kept:
        print_note(f"Added {counted(len(kept), 'run')} to {path}.")
    if stopped:
        raise stopped
    return status or (_STATUS["inconclusive"] if rounds.warnings else 0)


def _rounds(
    args: argparse.Namespace,
    sides: Sequence["Side"],
    request: SweepRequest,
    criteria: Criteria,
    path: Path,
    kept: list[RunRecord],
) -> "Rounds":
    from redline.cli.live import read_servers
    from redline.lab.bench.run import new_salt, run_benchmark
    from redline.lab.bench.traffic import check_dataset
    from redline.lab.compare.live.replay import replay
    from redline.lab.compare.live.rounds import Rounds
    from redline.lab.compare.runs.series import Series
    from redline.lab.compare.wording import run_line

    servers = read_servers(args, sides, args.budget)
    recorded = next((side for side in sides if isinstance(side, Series)), None)
    known = replay(recorded, request) if recorded else request.workloads()
    for workload in known:  # a bad dataset must not wait for a server's long start
        check_dataset(workload)
    if recorded:
        print_note(f"Repeating the workload of {recorded.label}.")

    def plan(target: Target) -> list[Workload]:
        with servers.progress("compare") as report:
            return known if recorded else plan_sweep(target, request, report)

    def measure(target: Target, workload: Workload, salt: int, title: str) -> RunRecord:
        with servers.progress(title) as report:
            return run_benchmark(
                target, workload, salt=salt, processes=args.processes, tag=args.tag, report=report
            )

    def keep(title: str, run: RunRecord) -> None:
        if not args.disable_tqdm:
            print_note(f"{title}, {run_line(run)}")
        append_record(path, run)
        kept.append(run)

    prepared = servers.prepare(sides, known[0])
    first_salt = new_salt() if args.salt is None else args.salt
    deadline = monotonic() + (args.budget or math.inf)
    return Rounds(prepared, criteria, plan, measure, keep, print_note, first_salt, deadline)


def _conclude(
    args: argparse.Namespace,
    comparison: "Comparison",
    warnings: list[RunWarning],
    path: Path | None,
    **more: Any,
) -> int:
    from redline.lab.compare.terminal import print_comparison
    from redline.lab.compare.warnings import about_runs

    of_runs = about_runs(list(comparison.sides.items()))
    comparison = replace(comparison, warnings=[*warnings, *comparison.warnings, *of_runs])
    if args.json:
        document = {
            "format_version": FORMAT_VERSION,
            **more,
            **comparison.document(),
            "output_file": path and printable(path),
            "runs": comparison.stamped_runs(),
        }
        print_utf8(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    else:
        print_comparison(comparison)
    return _STATUS[comparison.verdict]
