"""Damages valid input at random, and caps the time and memory of the parser that then reads it.

Each target tries a few cases with fixed seeds. `REDLINE_FUZZ=1000:9000` names other seeds, and a
failure's output ends with its own.
"""

import ast
import contextlib
import math
import os
import random
import re
import resource
import signal
from pathlib import Path

import psutil

import redline

CPU_SECONDS, MEMORY_BYTES = 10, 2**32  # for one case

NUMBERS = [0, -1, 1, 2, 63, 64, 65, 2**31, 2**63, 2**64, 10**400, 0.5, 1e-300, 1e308]
NUMBERS += [math.nan, math.inf, -math.inf]
ODD_TEXTS = [
    "",
    " ",
    "\0",
    "\n",
    "\r",
    "\\",
    '"',
    "'",
    "\ud800",
    "é🙂",
    "\ufeff",
    "\x1b[",
    "²",
    "٣",
]
ODD_TEXTS += [
    *"[]{}()<>$#=,:;.%-*&|/",
    "9" * 5000,
    "1e999",
    "nan",
    "inf",
    "-1",
    "0",
    "None",
    "null",
]


def cases(count):
    for seed in range(*map(int, os.environ.get("REDLINE_FUZZ", f"0:{count}").split(":"))):
        print("seed", seed)
        yield random.Random(seed)


def words_of(*patterns):
    """The short strings in the source of a parser: its keys, marks and flags."""
    root = Path(redline.__file__).parent
    matches = [list(root.glob(pattern)) for pattern in patterns]
    assert all(matches), f"one of {patterns} matches no file"
    trees = (ast.parse(path.read_text()) for paths in matches for path in paths)
    constants = (n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    return sorted({text for text in constants if isinstance(text, str) and 0 < len(text) <= 32})


def damaged_text(rng, texts, words):
    """Pieces are replaced, repeated or moved. Cuts fall between words, numbers and marks."""
    pieces = re.findall(r"\d+|[^\W\d]+|.", rng.choice(texts), re.DOTALL)
    for _ in range(rng.randint(1, 4)):
        numbers = [at for at, piece in enumerate(pieces) if piece.isdigit()]
        at, other = rng.randrange(len(pieces) + 1), rng.randrange(len(pieces) + 1)
        match rng.randrange(7):
            case 0 | 1 if numbers:
                pieces[rng.choice(numbers)] = str(rng.choice(NUMBERS))
            case 2:
                del pieces[at : at + rng.choice([1, 2, 8, 40, len(pieces)])]
            case 3:
                pieces[at:at] = pieces[other : other + rng.choice([2, 8, 40])]
            case 4:  # deep nesting, and patterns that backtrack
                pieces[at:at] = ["".join(pieces[at : at + rng.randint(1, 3)])[:8] * 5000]
            case _:
                pieces[at : at + rng.randrange(2)] = [rng.choice(rng.choice([words, ODD_TEXTS]))]
    return "".join(pieces)


def damaged_json(rng, document, words):
    """Members at any depth are replaced, dropped or added."""

    def word():
        return rng.choice(rng.choice([words, words, ODD_TEXTS]))

    def junk():
        match rng.randrange(9):
            case 0:
                return rng.choice([None, True, False, [], {}])
            case 1:
                return [junk() for _ in range(rng.randint(1, 2))]
            case 2:
                return {word(): junk()}
            case 3:
                nested, wrap = junk(), rng.choice([word(), None])
                for _ in range(rng.choice([5, 90, 120])):
                    nested = [nested] if wrap is None else {wrap: nested}
                return nested
            case 4 | 5 | 6:
                return rng.choice(NUMBERS)
        return word()

    def changed(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
            return junk()
        copy = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        match rng.randrange(8):
            case 0:
                del copy[key]
            case 1 if isinstance(value, dict):
                copy[word()] = junk()
            case _:
                copy[key] = changed(value[key])
        return copy

    for _ in range(rng.randint(1, 2)):
        document = changed(document)
    return document


class HangError(BaseException):
    """No `except Exception` in a parser may take it."""


@contextlib.contextmanager
def capped():
    """The time is the processor's, so a busy machine changes nothing."""

    def give_up(*_):
        raise HangError

    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGVTALRM, give_up)
    if limits[0] == resource.RLIM_INFINITY:
        most = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        yield
    except HangError:
        raise AssertionError(f"still running after {CPU_SECONDS} s") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
