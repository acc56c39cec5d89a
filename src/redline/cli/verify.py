"""`redline verify`: check that a server does not corrupt its output."""

import argparse
import dataclasses
import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from redline.cli.load_flags import add_server_flags, note_unused, read_target
from redline.cli.parser import CommandParser
from redline.cli.values import json_body, listed, seconds, user_path
from redline.lab.client.target import BACKENDS, Target, is_address
from redline.lab.errors import FileError, file_errors
from redline.lab.io.output import check_writable
from redline.lab.io.redaction import redact
from redline.lab.io.tables import print_note, print_result
from redline.lab.verify.files import Reference, SavedFinding, encode, load, save
from redline.lab.verify.judging.standard import STANDARDS
from redline.lab.verify.options import Options
from redline.lab.verify.result import Result
from redline.lab.verify.wording import sections
from redline.spec.errors import SettingError

if TYPE_CHECKING:
    from redline.lab.verify.run import Outcome

_STATUSES = {"clean": 0, "corrupt": 1, "inconclusive": 3}


def _parser() -> CommandParser:
    parser = CommandParser(
        "verify",
        "Record an idle server's answers, and ask again with its batch held at each "
        "graph bucket. Exits with 0 if it is clean, 1 if corrupt and 3 if inconclusive. It empties "
        "the server's prefix cache, and needs the server to itself.",
        usage="%(prog)s [URL] [flags]",
    )
    parser.set_defaults(tokenizer=None, gpu=None, served_model_name=None)
    add = parser.add_argument_group("server").add_argument
    add("url", nargs="?", default="127.0.0.1:30000", metavar="URL", help="default: %(default)s")
    add("--backend", metavar="NAME", help=f"{', '.join(BACKENDS)} (default: chat, if it works)")
    add_server_flags(add)
    add("--server-log", metavar="FILE", help="its growing log, for the buckets and the real batch")
    add("--buckets", type=listed(int), metavar="N,N", help="default: the server's graph sizes")
    add("--keep-cache", action="store_true", default=None, help="never flush its prefix cache")
    add("--extra-request-body", type=json_body, metavar="JSON", help="added to each request")

    add = parser.add_argument_group("bounds").add_argument
    add("--max-concurrency", type=int, metavar="N", help="the most requests in flight")
    add("--duration", type=seconds, metavar="SECONDS", help="at most; or 10m, 2h (default: 600)")
    add("--request-timeout", type=seconds, metavar="SECONDS", help="default: half that, up to 300")
    add("--tokens", type=int, metavar="N", help="go on until so many are compared (default: 10000)")

    add = parser.add_argument_group("prompts").add_argument
    add("--conversations", type=int, metavar="N", help="distinct agent conversations (default: 8)")
    long = "tokens in a long prompt, or 0 (default: up to 8192, as time allows)"
    add("--long-context", type=int, metavar="N", help=long)
    add("--seed", type=int, metavar="N", help="default: new for each run")

    add = parser.add_argument_group("judging").add_argument
    add("--exact", action="store_true", help="any changed bit is corruption: --standard exact")
    add("--standard", choices=STANDARDS, help="default: the strictest that the server allows")
    add("--tolerance", type=float, metavar="NATS", help="of a near tie (default: from the noise)")
    add("--against", metavar="URL|FILE", help="also compare with another server, or its reference")
    add("--replay", type=user_path, metavar="FILE", help="run a finding again, at its batch")

    add = parser.add_argument_group("output").add_argument
    add("--save-reference", type=user_path, metavar="FILE", help="the idle answers, for --against")
    where = "where findings are saved (default: %(default)s)"
    add("--findings", type=user_path, default="redline-findings", metavar="FOLDER", help=where)
    add(
        "--output-file",
        "-o",
        type=user_path,
        metavar="FILE",
        help="the result, for `redline report`",
    )
    add("--disable-tqdm", action="store_true", help="show no progress")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse(argv)
    target, options = read_target(args, args.url), _options(args)
    if args.replay and args.against is not None:
        raise SettingError("--replay and --against cannot be combined: a finding has its reference")
    _check_outputs(args)
    against = None if args.against is None else _other(args)
    replay = args.replay and load(args.replay, SavedFinding)
    if replay or isinstance(against, Reference):
        note_unused(
            args, ("backend", "conversations", "long_context"), ": the file has the prompts"
        )
    if replay:
        note_unused(args, ("buckets",), ": the finding has the batch")

    # These are imported late, so that --help and a mistyped flag get a quick answer.
    from redline.cli.live import live_progress
    from redline.lab.verify.run import verify

    with live_progress("verify", not args.disable_tqdm) as report:
        outcome = verify(target, options, against=against, replay=replay, report=report)
    result, stored = _store(args, outcome)
    print_result(args.json, msgspec.to_builtins(result), sections(result))
    if outcome.interrupted:
        return 130
    return _STATUSES[result.verdict] if stored or result.verdict == "corrupt" else 2


def _options(args: argparse.Namespace) -> Options:
    if args.exact and args.standard not in (None, "exact"):
        raise SettingError(f"--exact contradicts --standard {args.standard}")
    args.standard = "exact" if args.exact else args.standard
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Options)}
    return Options(**{name: value for name, value in given.items() if value is not None})


def _other(args: argparse.Namespace) -> Target | Reference:
    """Reads --against, which is a server's address or a saved reference."""
    path = user_path(args.against)
    if not args.against.strip():
        raise SettingError("--against takes an address or a file")
    if not os.path.exists(path) and is_address(args.against):
        return read_target(args, args.against)
    if not os.path.exists(path):
        raise FileError(f"{redact(args.against)} is no file, nor an address like http://host:port")
    return load(path, Reference)


def _check_outputs(args: argparse.Namespace) -> None:
    """Checks the output paths now, so that a bad one does not waste a run."""
    for path, other in (args.save_reference, None), (args.output_file, args.save_reference):
        if path:
            check_writable(path, other, args.against, args.replay, args.server_log)
    if os.path.exists(args.findings) and not os.path.isdir(args.findings):
        raise FileError(f"--findings takes a folder, and {args.findings} is a file")


def _store(args: argparse.Namespace, outcome: "Outcome") -> tuple[Result, bool]:
    """Saves the findings, reference and result. Also returns whether every write worked.

    A failed write is reported and not raised, so that the verdict is still printed.
    """
    problems = []

    def stored(path: Path, document: Reference | SavedFinding | Result) -> bool:
        try:
            with file_errors(path, "written"):
                path.parent.mkdir(parents=True, exist_ok=True)
            save(path, document)
            return True
        except FileError as error:
            problems.append(str(error))
            return False

    findings = []
    for saved in outcome.findings:
        finding, digest = saved.finding, hashlib.sha256(encode(saved).encode()).hexdigest()
        path = args.findings / f"{finding.kind}-batch{finding.batch}-{digest[:8]}.json"
        findings.append(replace(finding, file=str(path)) if stored(path, saved) else finding)
    result = replace(outcome.result, findings=findings)
    if args.save_reference and outcome.reference:
        stored(args.save_reference, outcome.reference)
    elif args.save_reference:
        print_note("--save-reference has no effect: the idle server finished no answer.")
    if args.output_file:
        stored(args.output_file, result)
    for problem in problems:
        print_note(f"redline verify: {problem}")
    return result, not problems
