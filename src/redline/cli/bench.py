"""`redline bench`: measure any OpenAI or SGLang server."""

import argparse
import sys

import msgspec

from redline.cli.load_flags import (
    DEFAULT_RECORDS,
    add_load_flags,
    add_records_flags,
    note_unused,
    read_request,
    read_target,
)
from redline.cli.parser import CommandParser
from redline.lab.bench.knee import find_knee
from redline.lab.bench.profiling import Profile
from redline.lab.bench.run_text import (
    describe_run,
    describe_sweep,
    describe_warning,
    plot_throughput,
)
from redline.lab.bench.sweep import SweepRequest, plan_sweep
from redline.lab.client.target import Target
from redline.lab.client.workload import Workload
from redline.lab.io.tables import counted, figure, print_note, print_text, print_utf8
from redline.lab.records import FORMAT_VERSION, RunRecord, append_record, check_appendable
from redline.spec.errors import SettingError
from redline.spec.settings.declaration import flag

_PORTS = {"vllm": 8000, "openai": 8000, "lmdeploy": 23333}
_PROFILE_OPTIONS = {
    "profile_activities": "activities",
    "profile_num_steps": "num_steps",
    "profile_by_stage": "profile_by_stage",
    "profile_stages": "profile_stages",
    "profile_output_dir": "output_dir",
    "profile_prefix": "profile_prefix",
}
_PROFILE_URLS = ("profile_prefill_url", "profile_decode_url")


def _parser() -> CommandParser:
    parser = CommandParser(
        "bench",
        "Measure any OpenAI or SGLang server, with bench_serving's flags. With only "
        "an address, it finds the model and the back end, and picks a sweep that suits them.",
        usage="%(prog)s [URL] [flags]",
    )
    add = parser.add_argument_group("server").add_argument
    add("url", nargs="?", metavar="URL", help="the same as --base-url")
    add("--base-url", metavar="URL", help="default: from --host and --port")
    add("--host", help="default: 127.0.0.1")
    add("--port", type=int, help="default: 30000, or the back end's usual one")
    add_load_flags(parser)

    add = parser.add_argument_group("output").add_argument
    add_records_flags(add, DEFAULT_RECORDS)
    add("--output-details", action="store_true", help="also store each request's times and text")
    add("--verbose", "-v", action="store_true", help="in a sweep, also print each run in full")
    add("--plot-throughput", action="store_true", help="draw the output rate over time")
    add("--disable-tqdm", action="store_true", help="show no progress")

    add = parser.add_argument_group("SGLang's profiler").add_argument
    add("--profile", action="store_true", help="call /start_profile and /stop_profile around a run")
    add("--profile-activities", nargs="+", metavar="NAME")
    add("--profile-num-steps", type=int, metavar="N")
    add("--profile-by-stage", action="store_true", default=None)
    add("--profile-stages", nargs="+", metavar="NAME")
    add("--profile-output-dir", metavar="FOLDER")
    add("--profile-prefix", metavar="TEXT")
    for name in _PROFILE_URLS:
        add(flag(name), nargs="*", metavar="URL")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    target, request = read_target(args, _url(args)), read_request(args)
    check_appendable(args.output_file)
    if args.url or args.base_url:
        note_unused(args, ("host", "port"), " beside a URL")
    if not args.profile:
        note_unused(args, (*_PROFILE_OPTIONS, *_PROFILE_URLS), " without --profile")
    records: list[RunRecord] = []
    try:
        _sweep(args, target, request, records)
    except BaseException as error:
        if records or isinstance(error, KeyboardInterrupt):
            _conclude(args, records, complete=False)
        raise
    _conclude(args, records, complete=True)
    return 1 if any(record.failed for record in records) else 0


def _sweep(
    args: argparse.Namespace, target: Target, request: SweepRequest, records: list[RunRecord]
) -> None:
    """Makes each run. A run is on disk and in `records` before the next one begins."""
    # These are imported late, so that --help and a mistyped flag get a quick answer.
    from redline.cli.live import live_progress
    from redline.lab.bench.run import run_benchmark
    from redline.lab.bench.traffic import check_dataset

    said: set[str] = set()
    with live_progress("bench", not args.disable_tqdm, said) as report:
        check_dataset(request.workloads()[0])
        workloads = plan_sweep(target, request, report)
    args.verbose |= len(workloads) == 1 or args.plot_throughput
    for number, workload in enumerate(workloads):
        label = _label(workload, number, len(workloads))
        with live_progress(label, not args.disable_tqdm, said) as report:
            record = run_benchmark(
                target,
                workload,
                salt=args.salt and args.salt + number,
                processes=args.processes,
                tag=args.tag,
                details=args.output_details,
                profile=_profile(args),
                report=report,
            )
        try:
            append_record(args.output_file, record)
            records.append(record)
        finally:  # print the figures even if the disk is full
            _show(args, label, record, stored=bool(records) and records[-1] is record)


def _show(args: argparse.Namespace, label: str, record: RunRecord, stored: bool) -> None:
    if args.json and stored:
        lines = list(map(describe_warning, record.warnings))
    elif stored and not args.verbose:
        print_note(f"{label}: {figure(record.output_throughput)} tok/s")
        return
    else:
        lines = [describe_run(record), ""]
    if args.plot_throughput:
        lines += [plot_throughput(record) or "--plot-throughput has no effect: no token was timed."]
    for line in lines:
        if args.json:
            print(line, file=sys.stderr, flush=True)
        else:
            print_text(line)


def _conclude(args: argparse.Namespace, records: list[RunRecord], complete: bool) -> None:
    if args.json:
        knee = find_knee(records)
        document = {
            "format_version": FORMAT_VERSION,
            "runs": records,
            "knee": knee and knee._asdict(),
            "complete": complete,
        }
        print_utf8(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    elif len(records) > (1 if args.verbose else 0):  # one run's block needs no table after it
        from redline.lab.compare.runs.series import Series
        from redline.lab.compare.warnings import about_runs

        warnings = () if args.verbose else about_runs([("Seen", Series("", records))])
        print_text("\n\n".join([describe_sweep(records), *map(describe_warning, warnings)]))
    count = counted(len(records), "run")
    stored = f"Added {count} to {args.output_file}." if records else "No run had finished."
    print_note(stored if complete else f"Stopped early. {stored}")


def _url(args: argparse.Namespace) -> str:
    if args.url and args.base_url:
        raise SettingError("give the address once: as URL or as --base-url")
    if (url := args.url or args.base_url) is not None:
        return url
    host = "127.0.0.1" if args.host in (None, "0.0.0.0") else args.host
    host = f"[{host}]" if host.count(":") > 1 and "[" not in host else host
    usual = _PORTS.get((args.backend or "").removesuffix("-chat"), 30000)
    return f"{host}:{usual if args.port is None else args.port}"


def _profile(args: argparse.Namespace) -> Profile | None:
    given = {key: getattr(args, name) for name, key in _PROFILE_OPTIONS.items()}
    options = {"activities": ["CPU", "GPU"]} | {k: v for k, v in given.items() if v is not None}
    urls = tuple(url for name in _PROFILE_URLS for url in getattr(args, name) or ())
    return Profile(options, urls) if args.profile else None


def _label(workload: Workload, number: int, runs: int) -> str:
    limit = f"concurrency {workload.max_concurrency}" if workload.max_concurrency else ""
    rate = f"rate {workload.request_rate:g}" if workload.request_rate else ""
    position = f"[{number + 1}/{runs}]" if runs > 1 else ""
    return " ".join(filter(None, (position, limit, rate))) or "all at once"
