"""Every way to write a flag: aliases, prefixes, negations, short forms and dotted keys.

The command line, the config file and `redline explain` all read names through this module.
"""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from redline.spec.settings import foreign
from redline.spec.settings.declaration import flag
from redline.spec.settings.kinds import Kind, Switch, Text
from redline.spec.settings.table import TABLE
from redline.spec.settings.vllm_flags import (
    SHORT_FLAGS,
    VLLM_ALIASES,
    VLLM_FLAGS,
    VLLM_LINE,
    VLLM_PORT,
    Translated,
)
from redline.spec.settings.vllm_foreign import ALSO_SGLANG

# Maps every spelling of a setting, or of another flag of SGLang or vLLM, to its main name.
NAMES: Mapping[str, str] = {
    **{alias: name for name, entry in TABLE.items() for alias in (name, *entry.aliases)},
    **{name: name for name in (*foreign.FLAGS, *VLLM_FLAGS)},
    **foreign.ALIASES,
    **VLLM_ALIASES,
}
VLLM_ONLY = frozenset((*VLLM_FLAGS, *foreign.VLLM_ONLY))

_FLAG = re.compile(r"(--?)([A-Za-z][\w-]*)(\.[^\s=]*)?(?:=(.*))?", re.DOTALL)
_VLLM = VLLM_ONLY.union(ALSO_SGLANG.split())
_OWN_FLAGS = {"config": "config", "help": "help", "-h": "help"}  # they are not settings
_ON_COMMAND_LINE = {**NAMES, **_OWN_FLAGS}
_LEVEL = re.compile(r"-O(\d)")
_OPPOSITES = {"enable": "disable", "disable": "enable"}


def kind_of(name: str) -> Kind | None:
    """The kind of a main name. Another engine's flag is a switch or text, and is never checked."""
    if entry := TABLE.get(name) or VLLM_FLAGS.get(name):
        return entry.kind
    if other := foreign.FLAGS.get(name):
        return Switch() if other.takes == "nothing" else Text()
    return None


def _negations() -> Iterable[tuple[str, str]]:
    for alias, name in NAMES.items():
        if isinstance(kind_of(name), Switch):
            yield f"no_{alias}", name
            verb, _, rest = alias.partition("_")
            if verb in _OPPOSITES and f"{_OPPOSITES[verb]}_{rest}" not in NAMES:
                yield f"{_OPPOSITES[verb]}_{rest}", name


# As in vLLM, --no-X turns a switch off, and --enable-X and --disable-X are each other's opposites.
NEGATIONS: Mapping[str, str] = dict(_negations())


class Written(NamedTuple):
    """One flag of a command line, with the words up to the next flag."""

    name: str  # with underscores and any dotted keys; "" for the words before the first flag
    words: list[str]
    text: str = ""  # as it was typed, without its value
    attached: bool = False  # the first word came after an equals sign


def split_flags(argv: Iterable[str]) -> list[Written]:
    """Groups a command line's words by flag, without knowing what each flag takes."""
    groups = [Written("", [])]
    for word in argv:
        if level := _LEVEL.fullmatch(word):
            groups.append(Written(SHORT_FLAGS["O"], [level[1]], "-O", True))
        elif match := _FLAG.fullmatch(word):
            dashes, name, keys, value = match.groups()
            name = name.replace("-", "_") if dashes == "--" else SHORT_FLAGS.get(name, f"-{name}")
            words = [] if value is None else [value]
            groups.append(Written(name + (keys or ""), words, word.partition("=")[0], bool(words)))
        elif word == "--":
            groups.append(Written("", []))
        else:
            groups[-1].words.append(word)
    return groups


def completions(start: str) -> list[str]:
    """The spellings that a prefix may stand for, one for each flag.

    Settings come first, then SGLang's other flags, and then vLLM's, so that a prefix that SGLang
    takes keeps its meaning.
    """
    if start in _ON_COMMAND_LINE or start in NEGATIONS:
        return [start]

    def rank(name: str) -> int:
        return 2 if name.partition(".")[0] in _VLLM else int(name in foreign.FLAGS)

    fitting = {name: alias for alias, name in _ON_COMMAND_LINE.items() if alias.startswith(start)}
    best = min(map(rank, fitting), default=None)
    found = [alias for name, alias in fitting.items() if rank(name) == best]
    return found or [alias for alias in NEGATIONS if alias.startswith(start)]


def spellings_of(name: str) -> list[str]:
    """A main name's flags, as the help and the docs list them."""
    short = [f"-{letters}" for letters, long in SHORT_FLAGS.items() if NAMES[long] == name]
    return [flag(alias) for alias, main in NAMES.items() if main == name] + short


def own_flag(start: str) -> str | None:
    """Returns "config" or "help" if the prefix stands for one of those."""
    found = completions(start)
    return _OWN_FLAGS.get(found[0]) if len(found) == 1 else None


def nearest_name(unknown: str) -> str | None:
    names = NEGATIONS if unknown.startswith("no_") else NAMES
    return next(iter(difflib.get_close_matches(unknown[:80], names, n=1, cutoff=0.7)), None)


def as_typed(requested: Mapping[str, Any]) -> dict[str, Any]:
    """Turns validated settings back into the flags that the user gave, with their values."""
    typed = dict(requested)
    for name, value in requested.items():
        if not isinstance(value, Translated):
            continue
        if all(requested.get(setting) == given for setting, given in value.settings.items()):
            typed = {n: v for n, v in typed.items() if n not in value.settings}
            typed[name] = value.given
        else:  # a later source overrode a part of it, so its settings must stand for it
            del typed[name]
    if typed.pop(VLLM_LINE, None):
        typed.setdefault("port", VLLM_PORT)
    return typed


def flag_words(typed: Mapping[str, Any]) -> list[str]:
    """The command line for the result of `as_typed`."""
    words = []
    for name, value in typed.items():
        if isinstance(value, bool):
            words.append(flag(name, value))
        else:
            for each in value if isinstance(value, list | tuple) else [value]:
                words += [flag(name), str(each)]
    return words
