"""Reads whether, how hard and for how long a model is asked to reason, in any client's words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.text.template_traits import EFFORTS, Traits

T = TypeVar("T")

_MAX_BUDGET = 2**31 - 1
_PICKLE = re.compile(r'\{"callable": ?"((?:[0-9a-f]{2}){1,256})"\}')
_BUDGET_PLUGIN = re.compile(
    rb"(?s).{1,16}sglang\.srt\.sampling\.custom_logit_processor.{1,4}"
    rb"\w+ThinkingBudgetLogitProcessor.{1,6}"
)
_OFF = "none"
_EFFORT_SYNONYMS = {"off": _OFF, "disable": _OFF, "ultra": "max"}
_THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}
_THINKING_MODES = {"thinking": True, "chat": False, **_THINKING_TYPES}
# Templates' names for whether reasoning from before the user's last message stays in the prompt,
# each with the value that keeps it.
KEEP_REASONING = {"clear_thinking": False, "drop_thinking": False, "preserve_thinking": True}


@dataclass(frozen=True)
class Reasoning:
    """None means that nothing was asked, so the server's default or the template's holds."""

    enabled: bool | None = None
    effort: Any = None  # one of EFFORTS, or a value that only this template knows
    budget: int | None = None  # in tokens; -1 lifts a default one
    keep_earlier: bool | None = None

    def over(self, default: "Reasoning") -> "Reasoning":
        pairs = zip(vars(self).values(), vars(default).values(), strict=True)
        return Reasoning(*(fallback if own is None else own for own, fallback in pairs))

    def variables(self, traits: Traits) -> dict[str, Any]:
        """Says the same to a chat template, under every name that templates read."""
        found: dict[str, Any] = {}
        if self.enabled is not None:
            found = dict.fromkeys(("enable_thinking", "thinking"), self.enabled)
        # A template that cannot turn reasoning off would otherwise announce its highest effort.
        effort = "low" if self.enabled is False else self.effort
        if effort is not None:
            found["reasoning_effort"] = (
                traits.nearest_effort(effort) if effort in EFFORTS else effort
            )
        if self.keep_earlier is not None:
            found |= {name: keeps == self.keep_earlier for name, keeps in KEEP_REASONING.items()}
        return found


def read_reasoning(given: Fields, traits: Traits) -> Reasoning:
    """Where spellings disagree, the order is SGLang's.

    `chat_template_kwargs` comes first, and a switch comes before what an effort implies.
    """
    kwargs = given.object("chat_template_kwargs")
    thinking, reasoning = _section(given, "thinking"), _section(given, "reasoning")
    template_effort = _effort(kwargs, "reasoning_effort", traits)
    efforts = [
        template_effort,
        _effort(thinking, "effort", traits),
        _effort(reasoning, reasoning.spelling("effort", "reasoning_effort"), traits),
        _effort(given, "reasoning_effort", traits),
        _effort(given.object("output_config"), "effort", traits),
    ]

    def switches() -> Iterator[bool | None]:
        yield _switch(kwargs, kwargs.spelling("enable_thinking", "thinking"))
        yield _word(kwargs, "thinking_mode", _THINKING_MODES)
        yield None if template_effort is None else template_effort != _OFF
        yield _word(thinking, "type", _THINKING_TYPES)
        for section in thinking, reasoning:
            yield _switch(section, section.spelling("enabled", "enable"))
        yield _switch(given, "enable_thinking")
        yield from (effort != _OFF for effort in efforts if effort is not None)
        yield True if thinking.values or reasoning.get("max_tokens") else None

    keeps = [
        None if section.get(name) is None else section.flag(name) == keeping
        for section in (kwargs, thinking, given)
        for name, keeping in KEEP_REASONING.items()
    ]
    return Reasoning(
        enabled=_first([*switches()]),
        effort=_first([effort for effort in efforts if effort != _OFF]),
        budget=read_budget(given),
        keep_earlier=_first(keeps),
    )


def read_budget(given: Fields) -> int | None:
    """The most tokens of reasoning, from a request or its `sampling_params`. -1 is no limit."""
    places = (
        (given, "thinking_token_budget"),  # vLLM
        (given, "thinking_budget"),
        (given, "max_thinking_tokens"),  # SGLang
        (_section(given, "thinking"), "budget_tokens"),  # Anthropic
        (_section(given, "reasoning"), "max_tokens"),
        (given.object("custom_params"), "thinking_budget"),  # SGLang
        (given.object("chat_template_kwargs"), "thinking_budget"),
    )
    asked = [
        each.integer(name, 0, -1, _MAX_BUDGET)
        for each, name in places
        if each.get(name) is not None
    ]
    return asked[0] if asked else None


def is_budget_plugin(value: Any) -> bool:
    """Whether a `custom_logit_processor` is one of SGLang's for a budget, which is built in here.

    The value holds a pickle of the class's name, in hex. It is only matched, and never loaded.
    """
    if fields.is_list(value):
        return all(
            each is None or (isinstance(each, str) and is_budget_plugin(each)) for each in value
        )
    found = isinstance(value, str) and _PICKLE.fullmatch(value)
    return bool(found and _BUDGET_PLUGIN.fullmatch(bytes.fromhex(found[1])))


def hides_reasoning(given: Fields) -> bool:
    """Whether the client wants the model's reasoning left out of the reply."""
    return not given.flag("include_reasoning", True) or _section(given, "reasoning").flag("exclude")


def _first(values: list[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)


def _section(given: Fields, name: str) -> Fields:
    """Some clients send true or false in place of the object."""
    value = given.get(name)
    return Fields({"enabled": value}, name) if isinstance(value, bool) else given.object(name)


def _switch(given: Fields, name: str) -> bool | None:
    return None if given.get(name) is None else given.flag(name)


def _word(given: Fields, name: str, meanings: dict[str, bool]) -> bool | None:
    if (word := given.string(name)) and word not in meanings:
        raise fields.mismatch(given.path(name), f"one of {', '.join(meanings)}", word)
    return meanings.get(word)


def _effort(given: Fields, name: str, traits: Traits) -> Any:
    """Refuses a name that the template does not know, which it might take for its maximum."""
    value = given.get(name)
    if isinstance(value, str):
        word = _EFFORT_SYNONYMS.get(value.lower(), value.lower())
        if word in (_OFF, *EFFORTS):
            return word
        if value in ("", "default", "auto"):
            return None
        if value in traits.other_efforts:
            return value
    elif isinstance(value, int | float) and not isinstance(value, bool):
        if 0 <= value < 1:  # SGLang's continuous scale
            return EFFORTS[int(value * len(EFFORTS))] if value else _OFF
        if traits.numeric_efforts:
            return value
    elif value is None:
        return None
    wanted = f"one of {_OFF}, {', '.join(EFFORTS)}, or a number from 0 to 0.99"
    raise fields.mismatch(given.path(name), wanted, value)
