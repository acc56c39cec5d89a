"""Reads a report's input files, and sorts them into runs, server logs and verifications."""

import os
from collections.abc import Sequence
from pathlib import Path

from redline.lab.compare.runs.files import RunFile, read_file, short_names
from redline.lab.diagnosis.summary import LogSummary, summarize
from redline.lab.logs.reader import LogReader, NotALogError, read_log
from redline.lab.verify.files import is_ours, load
from redline.lab.verify.result import Result


def read_inputs(texts: Sequence[str]) -> tuple[list[RunFile], list[LogSummary], dict[str, Result]]:
    """Reads each file. One that holds both a log and benchmark results counts as both."""
    files, logs, verifications = [], {}, {}
    for text, name in zip(texts, short_names(texts), strict=True):
        if is_ours(path := Path(os.path.expanduser(text))):
            verifications[name] = load(path, Result)
            continue
        if log := _log_in(text):
            logs[name] = summarize(log, log.name if text == "-" else name)
        if not log or (log.holds_results and text != "-"):
            files.append(read_file(text, name))
    return files, list(logs.values()), verifications


def _log_in(text: str) -> LogReader | None:
    if text == "-":
        return read_log(text)
    try:  # a pipe can be read only once, so it is assumed to hold runs
        return read_log(text) if os.path.isfile(os.path.expanduser(text)) else None
    except NotALogError:
        return None
