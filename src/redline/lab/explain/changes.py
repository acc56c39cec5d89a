"""Compares two explanations, and sorts their differences into causes and consequences."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

from redline.lab.explain.explanation import FORMAT_VERSION, Explanation, Setting
from redline.lab.explain.vllm_names import with_common_names
from redline.lab.setting_roles import INCIDENTAL, setting_role

Role = Literal["asked", "followed", "unexplained", "incidental", "one-sided"]

# A server derives these unless the user gives them. Each can change those later in the list.
_OUTCOMES = (
    "tokenizer_path",
    "served_model_name",
    "cuda_graph_max_bs",
    "cuda_graph_config",
    "mem_fraction_static",
    "max_total_tokens",
)
_DOUBT = "probably: the source does not show whether it was given"
_UNSETTLED = "one side does not show what the server works out"
_SYNONYMS = {"bfloat16": "bf16", "float8_e4m3fn": "fp8_e4m3", "NEXTN": "EAGLE"}


class Change(NamedTuple):
    """One setting that differs. Its `role` says whether it was requested or only followed."""

    name: str
    role: Role
    a: Any  # a and b are the values in effect
    b: Any
    requested_a: Any = None
    requested_b: Any = None
    note: str = ""


def find_changes(a: Explanation, b: Explanation) -> list[Change]:
    if a.engine != b.engine:
        a, b = with_common_names(a), with_common_names(b)
    found = [*_builds(a, b)]
    commands = a.engine == b.engine and not a.observed and not b.observed
    for name in dict.fromkeys([*a.settings, *b.settings]):
        first, second = a.settings.get(name), b.settings.get(name)
        if first and second:
            found += _compare(name, first, second, a.observed == b.observed)
        else:
            found += _one_sided(name, first, second, commands)
    # If nothing else was requested differently, the user probably set one of `_OUTCOMES`.
    if not any(one.role == "asked" for one in found):
        doubtful = {one.name: one for one in found if one.note == _DOUBT}
        if not (cause := next((doubtful[name] for name in _OUTCOMES if name in doubtful), None)):
            return found
        found[found.index(cause)] = cause._replace(role="asked")
    return [one._replace(role="followed") if one.role == "unexplained" else one for one in found]


def changes_document(a: Explanation, b: Explanation, changes: list[Change]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "a": a.document(),
        "b": b.document(),
        **{
            role.replace("-", "_"): [one._asdict() for one in changes if one.role == role]
            for role in get_args(Role)
        },
    }


def _builds(a: Explanation, b: Explanation) -> Iterator[Change]:
    pairs = {"engine": (a.engine, b.engine)}
    if a.engine == b.engine and a.version and b.version:
        pairs["version"] = a.version, b.version
    for name, (first, second) in pairs.items():
        if first != second:
            yield Change(name, "asked", first, second, first, second)
    for name in dict.fromkeys([*a.environment, *b.environment]):
        values = a.environment.get(name), b.environment.get(name)
        if a.observed or b.observed:
            yield Change(name, "one-sided", *values, *values)
        elif values[0] != values[1]:
            yield Change(name, "asked", *values, *values)


def _one_sided(name: str, a: Setting | None, b: Setting | None, commands: bool) -> Iterator[Change]:
    """Handles a setting that one side lacks. Between two commands, that is a requested change."""
    one = a or b
    assert one is not None
    values = a and a.value, b and b.value, a and a.requested, b and b.requested
    if one.requested is not None and commands:
        yield Change(name, "asked", *values, note=one.reason)
    elif one.source != "default":
        yield Change(name, "one-sided", *values, note=one.reason)


def _compare(name: str, a: Setting, b: Setting, alike: bool) -> Iterator[Change]:
    """Compares one setting. `alike` means that both sides were observed, or both forecast."""
    sources = {a.source, b.source}
    asked = not _same(a.requested, b.requested)
    reasons = [one.reason * (one.source not in ("user", "default")) for one in (a, b)]
    note = f"in B, {reasons[1]}" if reasons[1] else reasons[0] and f"in A, {reasons[0]}"
    unsettled = any(one.value in (None, "auto") and one.source == "default" for one in (a, b))
    role: Role
    if _same(a.value, b.value):
        # A log cannot show whether the user gave a value that equals the default.
        if not asked or "unknown" in sources or not (alike or sources & {"limited", "ignored"}):
            return
        role, note = "asked", "; ".join(filter(None, ("it changes nothing", note)))
    elif setting_role(name) == INCIDENTAL:
        role, note = "incidental", INCIDENTAL
    elif asked:
        role = "asked"
    elif unsettled and (not alike or "auto" in (a.value, b.value)) and "derived" in sources:
        role, note = "one-sided", _UNSETTLED
    elif "unknown" not in sources:
        role = "unexplained"
    elif unsettled and not alike:
        role, note = "one-sided", _UNSETTLED
    else:
        role, note = "unexplained" if name in _OUTCOMES else "asked", _DOUBT
    yield Change(name, role, a.value, b.value, a.requested, b.requested, note)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, str) and isinstance(b, str):
        return _SYNONYMS.get(a, a) == _SYNONYMS.get(b, b)
    return bool(a == b)
