"""`redline logs`: summarize a server's log, and suggest what to change."""

import signal
import time
from contextlib import suppress

from redline.cli.parser import CommandParser
from redline.lab.diagnosis.findings import find_in_log
from redline.lab.diagnosis.summary import summarize
from redline.lab.io.tables import figure, print_note, print_result
from redline.lab.logs.lines import Lines
from redline.lab.logs.reader import LogReader
from redline.spec.signals import StopSignals

_UPDATE_SECONDS = 2


def _parser() -> CommandParser:
    parser = CommandParser(
        "logs",
        "Sum up a log of Redline, SGLang or vLLM: restarts, batches, graphs, queueing, "
        "the cache, acceptance and crashes, with remedies. Exits with 1 if the server crashed, "
        "or its last start never became ready.",
    )
    parser.add_argument("file", metavar="FILE", help="plain or gzip; - is standard input")
    parser.add_argument(
        "-f",
        "--follow",
        action="store_true",
        help="go on as the log grows, with updates on standard error; Ctrl-C prints the summary",
    )
    return parser


def main(argv: list[str]) -> int:
    args, log = _parser().parse(argv), LogReader()
    if args.follow:
        updates = _Updates(log)
        with suppress(KeyboardInterrupt), StopSignals(signal.SIGTERM) as stop, stop.interruptible():
            log.read(Lines(args.file, updates.print_if_due), updates.print_if_due)
        log.require_log()
    else:
        log.read(Lines(args.file))
    document, sections = summarize(log)
    print_result(args.json, document, sections)
    return 1 if document["crashes"] or log.start.never_ready else 0


class _Updates:
    """Prints the live updates of --follow: the latest status, and each finding once per start."""

    def __init__(self, log: LogReader) -> None:
        self._log = log
        self._due = time.monotonic() + _UPDATE_SECONDS / 10  # the first update comes early
        self._lines = 0
        self._status = log.status
        self._printed: dict[tuple[str, str | None], str] = {}

    def print_if_due(self) -> None:
        log = self._log
        if log.lines == self._lines or time.monotonic() < self._due:
            return
        self._due, self._lines = time.monotonic() + _UPDATE_SECONDS, log.lines
        if (status := log.status) and status is not self._status:
            self._status = status
            print_note(
                f"{log.clock.text(log.time) or f'line {log.lines}'}  {status.running} running, "
                f"{status.queued} waiting, {figure(status.tokens_per_s)} tok/s, "
                f"cache {status.usage or 0:.0%} full"
            )
        for finding in find_in_log(log):
            if finding.code == "never-ready" and log.start.never_ready:
                continue  # it may still be starting
            start = finding.message.partition(":")[0] if log.start.number > 1 else "Start 1"
            if self._printed.get(key := (finding.code, finding.setting)) != start:
                self._printed[key] = start
                print_note(f"[{finding.code}] {finding.message} {finding.remedy}")
