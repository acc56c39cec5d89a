"""The kinds of value that a setting takes.

Each kind's `check` returns the value in its standard form, or raises a ValueError whose text
completes the sentence "the flag must be ...".
"""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal

_KEY = r"[!-~]([ -~]*[!-~])?"
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# As in vLLM, a small letter is a power of 1,000, and a capital a power of 1,024.
_WITH_UNIT = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)([kmgt])|(\d{1,18})([KMGT])", re.ASCII)


@dataclass(frozen=True)
class Switch:
    def check(self, value: object) -> bool:
        if not isinstance(value, bool):
            raise ValueError("True or False")
        return value


@dataclass(frozen=True)
class Text:
    def check(self, value: object) -> str:
        text = value.__fspath__() if hasattr(value, "__fspath__") else value
        if not isinstance(text, str) or not text:
            raise ValueError("a non-empty string")
        return text


@dataclass(frozen=True)
class Integer:
    low: int = 1
    high: int = 2**31 - 1
    special: int | None = None  # allowed although it is out of range

    def check(self, value: object) -> int:
        if hasattr(value, "__index__") and not isinstance(value, bool):
            number: int = value.__index__()
            if self.low <= number <= self.high or number == self.special:
                return number
        other = "" if self.special is None else f"{self.special} or "
        raise ValueError(f"{other}an integer from {self.low} to {self.high}")


@dataclass(frozen=True)
class Share:
    def check(self, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
            raise ValueError("a number above 0 and at most 1")
        return float(value)


@dataclass(frozen=True)
class Seconds:
    def check(self, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1e9:
            raise ValueError("a number of seconds above 0")
        return float(value)


@dataclass(frozen=True)
class Amount:
    """A size or a ratio, which may be fractional or zero."""

    def check(self, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1e9:
            raise ValueError("a number from 0 to 1e9")
        return float(value)


@dataclass(frozen=True)
class Secrets:
    """One key or several. They are never shown, not even in an error."""

    def check(self, value: object) -> tuple[str, ...]:
        keys = value if isinstance(value, list | tuple) and value else [value]
        if not all(isinstance(key, str) and re.fullmatch(_KEY, key) for key in keys):
            raise ValueError("printable ASCII, and not empty")
        return tuple(dict.fromkeys(map(str, keys)))


@dataclass(frozen=True)
class Texts:
    """Words that each match `pattern`: as a list, separated by commas, or as vLLM's JSON list."""

    pattern: str = r"\S+"
    wanted: str = "one or more words, separated by commas"
    whole: bool = False  # each entry is one word, even with commas or spaces in it

    def check(self, value: object) -> tuple[str, ...]:
        words: list[str] = []
        for entry in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(entry, str):
                raise ValueError(self.wanted)
            is_json = re.fullmatch(r'\[\s*(".*"\s*)?\]', entry, re.DOTALL)
            parts = re.findall(r'[^\s,"]+', entry[1:-1] if is_json else entry)
            words += [entry] if self.whole else parts
        if not words or not all(re.fullmatch(self.pattern, word) for word in words):
            raise ValueError(self.wanted)
        return tuple(dict.fromkeys(words))


@dataclass(frozen=True)
class Address:
    def check(self, value: object) -> str:
        self.parts(str(value))
        return str(value).removeprefix("tcp://")

    @staticmethod
    def parts(text: str) -> tuple[str, int]:
        found = re.fullmatch(r"(?:tcp://)?(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})", text, re.ASCII)
        if not found or not 0 < int(found[3]) < 2**16:
            raise ValueError("a host and a port, such as 10.0.0.1:20000 or [fd00::1]:20000")
        return found[1] or found[2], int(found[3])


@dataclass(frozen=True)
class Choice:
    names: tuple[str, ...]
    synonyms: Mapping[str, str] = field(default_factory=dict)

    def check(self, value: object) -> str:
        """Case does not matter, and neither does a dash in the place of an underscore."""
        name = str(value).lower().replace("_", "-")
        spelled = {each.lower(): each for each in self.names} | dict(self.synonyms)
        known = {each.replace("_", "-"): meant for each, meant in spelled.items()}
        if name not in known:
            raise ValueError("one of " + ", ".join(self.names))
        return known[name]


@dataclass(frozen=True)
class JsonObject:
    """The user gives JSON text or a mapping, and the setting holds the text."""

    def check(self, value: object) -> str:
        try:
            text = value if isinstance(value, str) else json.dumps(value)
            if isinstance(loaded := json.loads(text), dict):
                json.dumps(loaded, ensure_ascii=False).encode()  # /server_info must show it
                return text
        except UnicodeEncodeError:
            raise ValueError("JSON that holds no lone surrogate") from None
        except (TypeError, ValueError, RecursionError):
            pass
        raise ValueError("a JSON object")


Kind = (
    Switch
    | Text
    | Texts
    | Integer
    | Share
    | Seconds
    | Amount
    | Secrets
    | Address
    | Choice
    | JsonObject
)


def from_text(kind: Kind | None, text: str) -> object:
    """Reads a word of a command line or a file. What does not fit stays text, for `check`."""
    word = text.strip()
    if isinstance(kind, Switch):
        return _SWITCH_WORDS.get(word.lower(), text)
    if isinstance(kind, Choice) and word == "None":  # vLLM's way to leave a choice open
        return None
    if isinstance(kind, Integer) and kind.special == -1 and word.lower() == "auto":
        return -1
    try:
        if isinstance(kind, Integer):
            return _integer(word)
        return float(word) if isinstance(kind, Share | Seconds | Amount) else text
    except ValueError:
        return text


def json_from_text(key: str, text: str) -> object:
    """Reads the value of a dotted key as vLLM does: as JSON, or else a size, or else as text."""
    if key.endswith("+"):
        return text.split(",")
    for read in json.loads, _integer:
        with contextlib.suppress(ValueError, RecursionError):
            return read(text)
    return text


def _integer(word: str) -> int:
    if not (match := _WITH_UNIT.fullmatch(word)):
        return int(word)
    base, unit = (1000, match[2]) if match[2] else (1024, match[4].lower())
    return int(Decimal(match[1] or match[3]) * base ** (1 + "kmgt".index(unit)))
