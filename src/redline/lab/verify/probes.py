"""Generates the probes: prompts that hold random codes, which a right answer must repeat.

A conversation's earlier turns are scripted as a perfect agent would have answered. So a model's
mistake in one turn does not reach the next, and any turn can be asked by itself.
"""

import json
import random
import re
from typing import Any, Literal

import msgspec

from redline.lab.client.vocabulary import Vocabulary

# How prompts are sent: as messages with tool calls, as plain messages, as text, or as token ids.
Form = Literal["tools", "chat", "text", "ids"]
Kind = Literal["agent", "long", "twins", "copy", "filler"]

CODE = re.compile(r"[A-Z]{3}-\d{5}")  # there are 700 million, so none is guessed
FILLER_TOKENS = 32  # the length of a filler's reference
_CALL_TOKENS, _FACT_TOKENS, _COPIED_WORDS, _TWIN_WORDS = 64, 40, 32, 200
_ID_TOKENS = 24
_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"
TOOLS = {
    "find_order": ("order", "Look up an order by its code."),
    "track_parcel": ("parcel", "Find the locker that holds a parcel."),
}
_TOOL_LIST = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {
                "type": "object",
                "properties": {argument: {"type": "string"}},
                "required": [argument],
            },
        },
    }
    for name, (argument, description) in TOOLS.items()
]
_TOOLS_IN_WORDS = (
    "You have the tools find_order(order) and track_parcel(parcel). To use one, reply with only "
    '{"name": TOOL, "arguments": {...}}.\n'
)
_Message = dict[str, Any]


class Probe(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One request and what its answer must contain. The fields are stored keys."""

    task: str  # equal for probes that differ only in their random words and codes
    prompt: str | list[Any]  # text, token ids or messages
    max_tokens: int
    tools: bool = False  # whether the request offers the tools
    facts: list[str] = []  # strings that a right answer contains
    call: str | None = None  # the tool that a right answer calls

    @property
    def fields(self) -> dict[str, Any]:
        return {"tools": _TOOL_LIST} if self.tools else {}

    @property
    def codes(self) -> set[str]:
        """All codes in the prompt."""
        return set(CODE.findall(json.dumps(self.prompt)))


class Thread(msgspec.Struct, frozen=True):
    """A sequence of probes that share a prefix and are sent in order, such as one conversation."""

    kind: Kind
    probes: list[Probe]
    size: int = 0  # the number of random words or ids around the fact, if there are any


class ProbeGenerator:
    """Writes threads in the form that one server takes. The same seed gives the same threads."""

    def __init__(self, form: Form, vocabulary: Vocabulary, seed: int) -> None:
        self._form, self._vocabulary = form, vocabulary
        self._rng = random.Random(f"verify {seed}")

    def write(self, kind: Kind, size: int = 0) -> Thread:
        """Returns a new thread. `size` is the length of a long context, in words or ids."""
        size = size if kind == "long" else _TWIN_WORDS * (kind == "twins")
        if self._form == "ids":
            return Thread(kind, self._ids(kind, size), size)
        if size:
            return Thread(kind, self._haystacks(kind, size), size)
        write = {"agent": self._agent, "copy": self._copy, "filler": self._story}[kind]
        return Thread(kind, write())

    def _agent(self) -> list[Probe]:
        order, parcel, locker = self._code(), self._code(), self._code()
        tools = self._form == "tools"
        opening = f"{'' if tools else _TOOLS_IN_WORDS}Look up order {order}. Which is its parcel?"
        messages = [_user(opening)]
        probes: list[Probe] = []

        def ask(facts: list[str], call: str | None = None) -> None:
            probes.append(
                Probe(
                    task=f"agent turn {len(probes) + 1}",
                    prompt=self._rendered(messages),
                    max_tokens=_CALL_TOKENS,
                    tools=tools,
                    facts=facts,
                    call=call if tools else None,
                )
            )

        steps = (
            ("find_order", order, "parcel", parcel, "Track that parcel. Which is its locker?"),
            ("track_parcel", parcel, "locker", locker, "List the order, parcel and locker codes."),
        )
        for tool, given, thing, found, question in steps:
            ask([given], tool)
            messages += self._exchange(tool, given, {TOOLS[tool][0]: given, thing: found})
            ask([found])
            messages += [_assistant(f"The {thing} is {found}."), _user(question)]
        ask([order, parcel, locker])
        return probes

    def _exchange(self, tool: str, code: str, result: dict[str, str]) -> list[_Message]:
        arguments = {TOOLS[tool][0]: code}
        if self._form != "tools":
            call = json.dumps({"name": tool, "arguments": arguments})
            return [_assistant(call), _user(f"The tool returned {json.dumps(result)}")]
        name = f"c{code.replace('-', '')}"  # Mistral's template takes only nine such characters
        function = {"name": tool, "arguments": json.dumps(arguments)}
        return [
            _assistant("")
            | {"tool_calls": [{"id": name, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": name, "content": json.dumps(result)},
        ]

    def _haystacks(self, kind: Kind, size: int) -> list[Probe]:
        """Two texts that differ only in one code, so that a wrong prefix cache hit shows."""
        before, after = self._words(size * 2 // 3), self._words(size // 3)
        probes = []
        for number, code in enumerate((self._code(), self._code()), 1):
            text = f"Notes:{before}.\nThe door code is {code}.\n{after}.\nWhat is the door code?"
            prompt = self._rendered([_user(text)])
            probes.append(
                Probe(task=f"{kind} {number}", prompt=prompt, max_tokens=_FACT_TOKENS, facts=[code])
            )
        return probes

    def _copy(self) -> list[Probe]:
        """Asks for a line to be repeated. Without logprobs, only this shows every wrong token."""
        line = f"{self._code()}{self._words(_COPIED_WORDS)}"
        prompt = self._rendered([_user(f"Repeat this line exactly, and say nothing else:\n{line}")])
        return [Probe(task="copy", prompt=prompt, max_tokens=2 * _COPIED_WORDS, facts=[line])]

    def _story(self) -> list[Probe]:
        text = f"Robot {self._code()} thinks of:{self._words(4)}. Tell its story, at great length."
        return [
            Probe(task="filler", prompt=self._rendered([_user(text)]), max_tokens=FILLER_TOKENS)
        ]

    def _ids(self, kind: Kind, size: int) -> list[Probe]:
        """Random ids in the same shapes as the texts: prompts that grow, and prompts that fork."""

        def random_ids(count: int) -> list[int]:
            return self._vocabulary.ids(self._rng, count)

        if kind == "agent":
            history = random_ids(self._rng.randrange(300, 400))
            prompts = [history[: len(history) * turn // 5] for turn in range(1, 6)]
        elif size:
            before, after = random_ids(size * 2 // 3), random_ids(size // 3)
            prompts = [before + random_ids(8) + after for _ in range(2)]
        else:
            prompts = [random_ids(self._rng.randrange(8, 72))]
        name = "agent turn" if kind == "agent" else kind
        return [
            Probe(
                task=f"{name} {number}" if len(prompts) > 1 else name,
                prompt=prompt,
                max_tokens=FILLER_TOKENS if kind == "filler" else _ID_TOKENS,
            )
            for number, prompt in enumerate(prompts, 1)
        ]

    def _rendered(self, messages: list[_Message]) -> str | list[_Message]:
        if self._form != "text":
            return list(messages)
        lines = (f"{each['role'].title()}: {each['content']}\n" for each in messages)
        return "".join(lines) + "Assistant:"

    def _code(self) -> str:
        return f"{''.join(self._rng.choices(_LETTERS, k=3))}-{self._rng.randrange(10**4, 10**5)}"

    def _words(self, count: int) -> str:
        return self._vocabulary.text(self._rng, count)


def _user(text: str) -> _Message:
    return {"role": "user", "content": text}


def _assistant(text: str) -> _Message:
    return {"role": "assistant", "content": text}
