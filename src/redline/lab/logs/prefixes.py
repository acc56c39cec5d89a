"""Reads what surrounds a log message: colour codes, a collector's JSON, timestamps and ranks."""

import json
import re
from datetime import datetime, timedelta

COLOUR = re.compile(r"(?:\x1b|#033|\\x1b|\^\[)\[[0-9;]{0,32}[A-Za-z]")
_RANKS = re.compile(r"(?<![\w-])((?:(?:DP|PP|ATTN_CP|MOE_DP|TP|EP)\d{1,4} ?){1,6})\]")
_DP_RANK = re.compile(r"(?<!_)DP(\d+)")
_TIME = r"(\d\d:\d\d:\d\d)"
# Timestamp formats in order of preference. The servers' own come first, and then the collectors'.
_STAMPS = tuple(
    map(
        re.compile,
        (
            rf"\[(\d{{4}}-\d\d-\d\d) {_TIME}",
            rf"(?:INFO|WARNING|ERROR|DEBUG|CRITICAL) (\d\d-\d\d) {_TIME}",
            rf"\[(){_TIME}[\] .]",
            rf"(\d{{4}}-\d\d-\d\d)[T ]{_TIME}",
            rf"^([A-Z][a-z]{{2}} [ \d]?\d) {_TIME}",
        ),
    )
)
_OWN_STAMPS = 3
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
_EPOCH = datetime(2000, 1, 1)  # stands in for a missing year; it has a 29 February
_DAY = 86400
_PREFIX_LENGTH = 250


def bare(line: str) -> str:
    """Returns the message without colour codes, or the JSON of Docker or `journalctl -o json`."""
    line = line.lstrip("\ufeff").replace("\xa0", " ")  # web pages add no-break spaces
    if line.startswith("{"):
        try:
            record = json.loads(line)
            message = record.get("log", record.get("MESSAGE"))
            line = bytes(message).decode(errors="replace") if type(message) is list else message
        except (ValueError, TypeError, RecursionError):
            return ""
        if not isinstance(line, str):
            return ""
    return COLOUR.sub("", line) if "\x1b" in line or "#033" in line or "^[" in line else line


def ranks_of(line: str) -> tuple[int, str]:
    """Returns the line's DP rank, and its whole rank prefix, such as "DP1 TP4"."""
    if not (match := _RANKS.search(line, 0, _PREFIX_LENGTH)):
        return 0, ""
    dp_rank = _DP_RANK.search(match[1])
    return int(dp_rank[1]) if dp_rank else 0, match[1]


class Clock:
    """Converts a log's timestamps to seconds, and back to text with as much date as they had."""

    def __init__(self) -> None:
        self._format = "%H:%M:%S"
        self._patterns = _STAMPS
        self._stamp: tuple[str, ...] = ()
        self._seconds = 0
        self._wraps = 0  # how many days or years have rolled over, if stamps lack them

    def read(self, line: str) -> int | None:
        for pattern in self._patterns:
            if match := pattern.search(line, 0, _PREFIX_LENGTH):
                # Ignore collectors' stamps from now on, since they may be in another time zone.
                if pattern in _STAMPS[:_OWN_STAMPS]:
                    self._patterns = _STAMPS[:_OWN_STAMPS]
                break
        else:
            return None
        if (stamp := match.groups()) != self._stamp:
            try:
                self._seconds, self._stamp = self._parse(*stamp), stamp
            except ValueError:
                return None
        return self._seconds

    def text(self, seconds: int | None) -> str | None:
        if seconds is None:
            return None
        try:
            return (_EPOCH + timedelta(seconds=seconds)).strftime(self._format)
        except OverflowError:
            return None

    def _parse(self, date: str, time: str) -> int:
        if date[:1].isalpha():
            date = f"{_MONTHS.index(date[:3]) // 3 + 1:02}-{int(date[4:]):02}"
        moment = datetime.fromisoformat("2000-01-01"[: 10 - len(date)] + f"{date} {time}")
        seconds = int((moment - _EPOCH).total_seconds())
        self._format = {10: "%Y-%m-%d %H:%M:%S", 5: "%m-%d %H:%M:%S", 0: "%H:%M:%S"}[len(date)]
        if len(date) == 10:
            return seconds
        period = (366 if date else 1) * _DAY
        if self._stamp and len(self._stamp[0]) < 10:
            self._wraps += seconds + self._wraps * period < self._seconds - period / 2
        return seconds + self._wraps * period
