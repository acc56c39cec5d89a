"""Compares two explanations, and sorts their differences into causes and consequences."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

from redline.lab.explain.explanation import FORMAT_VERSION, Explanation, Setting
from redline.lab.explain.vllm_names import with_common_names
from redline.lab.setting_roles import INCIDENTAL, setting_role

Role = Literal["asked", "followed", "unexplained", "incidental", "one-sided"]

# A server derives each of these from the settings beside it, unless the user gives it. Each can
# change those later in the list. The caches' sizes follow from nearly any setting.
_BATCH = "engine version tp_size dp_size pp_size max_running_requests"
_GRAPHS = f"{_BATCH} chunked_prefill_size speculative_algorithm disable_cuda_graph"
_OUTCOMES = {
    "tokenizer_path": "model_path",
    "served_model_name": "model_path",
    "cuda_graph_max_bs": _BATCH,
    "cuda_graph_config": f"{_GRAPHS} cuda_graph_max_bs_decode cuda_graph_max_bs_prefill",
    "mem_fraction_static": f"{_GRAPHS} cuda_graph_max_bs cuda_graph_config enable_dp_attention",
    "max_total_tokens": "",
    "hicache_storage_dir": "hicache_storage_backend",
    "hicache_storage_size": "hicache_storage_backend",
    "hicache_size": "",
    "hicache_ratio": "",
    "enable_hierarchical_cache": "",
}
_DOUBT = "probably: the source does not show whether it was given"
_POSSIBLE = "a possible cause: the source does not show whether it was given"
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
    given = a.engine == b.engine and a.observed == b.observed and a.only_given and b.only_given
    for name in dict.fromkeys([*a.settings, *b.settings]):
        first, second = a.settings.get(name), b.settings.get(name)
        if first and second:
            found += _compare(name, first, second, a.observed == b.observed)
        else:
            found += _one_sided(name, first, second, given)
    # If nothing was asked that one of `_OUTCOMES` follows from, the user probably gave it.
    asked = {one.name for one in found if one.role == "asked"}
    doubtful = {one.name: at for at, one in enumerate(found) if one.note == _DOUBT}
    for name, inputs in _OUTCOMES.items():
        if name in doubtful and not (asked.intersection(inputs.split()) if inputs else asked):
            found[doubtful[name]] = found[doubtful[name]]._replace(role="asked", note=_POSSIBLE)
            asked.add(name)
    if not asked:
        return found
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
    if a.engine != b.engine:
        yield Change("engine", "asked", a.engine, b.engine, a.engine, b.engine)
    elif a.version and b.version and a.version != b.version:
        yield Change("version", "asked", a.version, b.version, a.version, b.version)
    for name in dict.fromkeys([*a.environment, *b.environment]):
        values = a.environment.get(name), b.environment.get(name)
        if a.observed or b.observed:
            yield Change(name, "one-sided", *values, *values)
        elif values[0] != values[1]:
            yield Change(name, "asked", *values, *values)


def _one_sided(name: str, a: Setting | None, b: Setting | None, given: bool) -> Iterator[Change]:
    """Handles a setting that one side lacks. If both list what was `given`, it was requested."""
    one = a or b
    assert one is not None
    values = a and a.value, b and b.value, a and a.requested, b and b.requested
    if one.requested is not None and given:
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
        if setting_role(name) == INCIDENTAL:  # such as the port that `--port 0` has picked
            return
        # A log cannot show whether the user gave a value that equals the default.
        if not asked or "unknown" in sources or not (alike or sources & {"limited", "ignored"}):
            return
        role, note = "asked", "; ".join(filter(None, ("it changes nothing", note)))
    elif setting_role(name) == INCIDENTAL:
        role, note = "incidental", INCIDENTAL
    elif asked and not _limits_the_same(a, b) and not _limits_the_same(b, a):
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


def _limits_the_same(a: Setting, b: Setting) -> bool:
    """Whether both sides printed one value, which `a` kept and `b` then lowered."""
    return (a.source, b.source) == ("derived", "limited") and a.value == b.requested


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, str) and isinstance(b, str):
        return _SYNONYMS.get(a, a) == _SYNONYMS.get(b, b)
    return bool(a == b)
