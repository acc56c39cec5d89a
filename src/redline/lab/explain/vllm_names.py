"""Puts vLLM's arguments under the names that SGLang and Redline use, for a comparison."""

from dataclasses import replace

from redline.lab.explain.explanation import Explanation, Setting
from redline.spec.settings.declaration import flag
from redline.spec.settings.kinds import from_text, json_from_text
from redline.spec.settings.spellings import NAMES, NEGATIONS, kind_of
from redline.spec.settings.table import TABLE
from redline.spec.settings.validation import check
from redline.spec.settings.vllm_flags import Translated


def with_common_names(explanation: Explanation) -> Explanation:
    """An argument that has no equivalent, or a value that Redline refuses, stays as it is."""
    if explanation.engine != "vllm":
        return explanation
    given = {
        name: _value(name, one.value)
        for name, one in explanation.settings.items()
        if one.source == "user"
    }
    checked, _ = check(given)
    settings = {n: Setting(v, v, "user") for n, v in checked.items() if n in TABLE}
    renamed = set(settings)
    for name, value in checked.items():
        if isinstance(value, Translated) and value.settings:
            renamed.add(name)
            for setting in value.settings.keys() & settings.keys():
                settings[setting] = replace(settings[setting], reason=f"set by {flag(name)}")
    for name, one in explanation.settings.items():
        if name not in given or _main_name(name) not in renamed:
            settings[name] = one
    return replace(explanation, settings=settings)


def _main_name(name: str) -> str:
    head = name.partition(".")[0]
    return (NAMES.get(head) or NEGATIONS.get(head, head)).partition(".")[0]


def _value(name: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    if "." in NAMES.get(name, name):
        return json_from_text(name, value)
    return from_text(kind_of(_main_name(name)), value)
