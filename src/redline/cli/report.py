"""`redline report`: runs, logs and verifications as one HTML page, CSV or Markdown."""

from pathlib import Path

from redline.cli.parser import CommandParser
from redline.cli.values import user_path
from redline.lab.errors import FileError
from redline.lab.io.output import check_writable, write_whole
from redline.lab.io.tables import print_json, print_note, print_utf8
from redline.spec.errors import SettingError

_FORMATS = {".html": "html", ".htm": "html", ".csv": "csv", ".md": "md", ".markdown": "md"}


def _parser() -> CommandParser:
    parser = CommandParser(
        "report",
        "Write runs as one self-contained HTML page, CSV or Markdown: throughput "
        "against speed per user, latency percentiles, comparisons and warnings; what servers' "
        "logs show; and what `redline verify` covered.",
    )
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUNS",
        help="record files, results of bench_serving, vLLM or aiperf, servers' logs or verify's "
        "results; FILE#TAG takes part of a file of runs",
    )
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        type=user_path,
        metavar="FILE",
        help="a .html, .csv or .md file; may be repeated (default: Markdown on standard output)",
    )
    parser.add_argument(
        "--format",
        type=lambda name: name.lower().replace("markdown", "md"),
        choices=["html", "csv", "md"],
        help="for standard output, or a file with another ending",
    )
    parser.add_argument(
        "--table",
        choices=["runs", "comparisons", "logs", "coverage"],
        help="what a CSV holds: a row for each run (the default), verdict, span of a log, "
        "or batch size of a verification",
    )
    parser.add_argument("--title", help="the heading of the page or the Markdown")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    paths = [path for path in args.output if str(path) != "-"]
    outputs: dict[Path | None, str] = {path: _format_of(path, args.format) for path in paths}
    if len(paths) < len(args.output) or (not paths and (args.format or not args.json)):
        if args.json:
            raise SettingError("with --json, the report itself needs a file; name one with -o")
        outputs[None] = args.format or "md"
    if args.table and "csv" not in outputs.values():
        _note("--table has no effect: only a CSV is one table")
    if args.title and set(outputs.values()) == {"csv"}:
        _note("--title has no effect: a CSV has no heading")

    # These are imported late, so that --help and a mistyped flag do not wait for SciPy.
    from redline.lab.compare.runs.files import find_file
    from redline.lab.report.contents import build_report
    from redline.lab.report.inputs import read_inputs
    from redline.lab.report.markdown import render_markdown
    from redline.lab.report.page import render_page
    from redline.lab.report.spreadsheet import CSV_TABLES

    for source, _ in filter(None, map(find_file, args.runs)):
        if any(path.is_file() and path.samefile(source) for path in paths):
            raise FileError(f"{source} holds the runs; write the report to another file")
    files, logs, verifications = read_inputs(args.runs)
    for warning in (warning for file in files for warning in file.warnings):
        _note(warning.message)
    title = f"{'Benchmark' if files else 'Verification' if verifications else 'Log'} report"
    report = build_report(files, args.title or title, logs, verifications)
    if args.table == "comparisons" and "csv" in outputs.values() and not report.comparisons:
        raise SettingError("--table comparisons needs two servers or tags with a load in common")
    table = args.table or ("runs" if files else "coverage" if verifications else "logs")
    held = {"logs": logs, "coverage": verifications}.get(table, files)
    if "csv" in outputs.values() and not held:
        raise SettingError(f"--table {table} has nothing to show: no file holds {table}")

    render = {"html": render_page, "csv": CSV_TABLES[table], "md": render_markdown}
    for path, kind in outputs.items():
        if path is None:
            print_utf8(render[kind](report).encode())
        else:
            write_whole(path, render[kind](report))
            print_note(f"Wrote {path}: {report.summary}")
    if args.json:
        print_json(report.document() | {"outputs": list(map(str, paths))})
    return 0


def _format_of(path: Path, asked: str | None) -> str:
    by_name = _FORMATS.get(path.suffix.lower())
    if by_name and asked and by_name != asked:
        raise SettingError(f"--format {asked} contradicts the ending of {path}")
    if path.suffix.lower() in (".jsonl", ".json"):
        raise SettingError(f"-o names the report to write, and {path} looks like a file of runs")
    if not (kind := by_name or asked):
        raise SettingError(f"{path} must end in .html, .csv or .md, or else give --format")
    check_writable(path)
    return kind


def _note(message: str) -> None:
    print_note(f"redline report: {message}")
