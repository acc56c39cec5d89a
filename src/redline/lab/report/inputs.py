"""Sorts a report's files into runs and servers' logs. One file may hold both."""

import os
from collections.abc import Sequence

from redline.lab.compare.files import RunFile, read_file, short_names
from redline.lab.logs.reader import LogReader, NotALogError, read_log
from redline.lab.logs.summary import LogSummary, summarise

__all__ = ["read_inputs"]


def read_inputs(texts: Sequence[str]) -> tuple[list[RunFile], list[LogSummary]]:
    files, logs = [], {}
    for text, name in zip(texts, short_names(texts), strict=True):
        if log := _log_in(text):
            logs[name] = summarise(log, log.name if text == "-" else name)
        if not log or (log.holds_results and text != "-"):
            files.append(read_file(text, name))
    return files, list(logs.values())


def _log_in(text: str) -> LogReader | None:
    if text == "-":
        return read_log(text)
    try:  # a pipe can be read only once, and is taken to hold runs
        return read_log(text) if os.path.isfile(os.path.expanduser(text)) else None
    except NotALogError:
        return None
