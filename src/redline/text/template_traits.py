"""Finds out what a chat template can render, and fits a conversation to that.

Templates differ in the roles that they know, in where they allow a system message, and in their
names for reasoning efforts. Many drop what they do not know without a word. So the server renders
a few short conversations at start-up, and looks at what comes out.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

from redline.text.template_sandbox import JinjaTemplate

Message = dict[str, Any]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # from least to most
RARE_ROLES = ("developer", "latest_reminder")
_MARK = "Redline7probe"
_RESULT, _END_RESULT = "<tool_response>", "</tool_response>"


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The defaults describe a template that takes every conversation as it is."""

    variables: frozenset[str]  # that it reads from its context
    roles: tuple[str, ...] = RARE_ROLES  # the rare roles that it knows
    first_system: bool = True  # renders a system message that opens the conversation
    later_system: bool = True  # renders one that comes later
    tool_results: bool = True
    parallel_calls: bool = True  # renders several calls in one message
    needs_user: bool = False  # refuses a conversation without a question of the user's
    alternates: bool = False  # refuses two messages of one role in a row
    message_tools: bool = True  # renders the `tools` of a system message
    tasks: bool = True  # renders a message's `task`
    efforts: tuple[str, ...] = ()  # those of EFFORTS that it knows; empty if it takes them all
    other_efforts: frozenset[str] = frozenset()  # names of its own
    numeric_efforts: bool = False
    reasoning_keys: tuple[str, ...] = ()  # other keys that it reads a message's reasoning from
    part_separator: str = ""  # between the text parts of one message

    def nearest_effort(self, effort: str) -> str:
        """`effort` is one of EFFORTS. Between two that are equally near, the higher one wins."""
        rank = EFFORTS.index(effort)
        known = reversed(self.efforts or [effort])
        return min(known, key=lambda name: abs(EFFORTS.index(name) - rank))


def probe(template: JinjaTemplate, constants: Mapping[str, Any]) -> Traits:
    """`constants` are the variables that every rendering gets."""
    user = {"role": "user", "content": "Hi"}

    def render(*messages: Message, **variables: Any) -> str:
        context = {**constants, "add_generation_prompt": True, "messages": [*messages], **variables}
        try:
            return template(context)
        except Exception:  # a template refuses by raising, and can fail in any other way too
            return ""

    def shows(*messages: Message) -> bool:
        # Nothing can be learned about a template that does not even show a user's text.
        return _MARK in render(*messages) or _MARK not in render(user | {"content": _MARK})

    system = {"role": "system", "content": _MARK}
    call = {"id": "probe0001", "type": "function", "function": {"name": "f", "arguments": {}}}
    called = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "name": "f", "content": _MARK}
    tool = {"type": "function", "function": {"name": _MARK, "description": "", "parameters": {}}}
    twice = called | {"tool_calls": [call, call | {"id": "probe0002"}]}

    def refuses(*messages: Message, **variables: Any) -> bool:
        return bool(render(user, **variables)) and not render(*messages, **variables)

    return Traits(
        variables=template.variables,
        roles=tuple(role for role in RARE_ROLES if role in template.words),
        first_system=shows(system, user),
        later_system=shows(user, {"role": "assistant", "content": "Hi"}, system, user),
        tool_results=shows(user, called, result),
        parallel_calls=not refuses(user, twice) or refuses(user, called),
        needs_user=refuses(system) or refuses(system, tools=[tool]),
        alternates=refuses(user, user),
        message_tools=_MARK in render(system | {"content": "Hi", "tools": [tool]}, user),
        tasks="task" in template.words,
        reasoning_keys=tuple(key for key in ("reasoning", "thinking") if key in template.words),
        **_efforts(template, lambda to: render(user, enable_thinking=True, reasoning_effort=to)),
    )


def _efforts(template: JinjaTemplate, render: Callable[[Any], str]) -> dict[str, Any]:
    """A template may raise on an unknown effort, treat it like one that it names, or print it."""
    if "reasoning_effort" not in template.variables:
        return {}
    unknown = render(_MARK)
    if _MARK.lower() in unknown.lower():
        return {"numeric_efforts": True}
    words = {word for word in template.words if isinstance(word, str) and word.isidentifier()}
    prompts = {name: prompt for name in {*EFFORTS, *words} if (prompt := render(name))}
    distinct = {name for name, prompt in prompts.items() if prompt != unknown}
    return {
        "efforts": tuple(name for name in EFFORTS if name in distinct | (words & prompts.keys())),
        "other_efforts": frozenset(distinct - {*EFFORTS}),
        "numeric_efforts": render(50) not in ("", unknown),
    }


def fit_messages(messages: Sequence[Message], traits: Traits) -> list[Message]:
    """Moves each text that the template would drop, or refuse, to where it renders it."""
    fitted: list[Message] = []
    texts: list[list[str]] = []  # the paragraphs of each fitted message
    waiting: list[str] = []  # system texts for the next user message or tool result

    def add(message: Message, paragraphs: list[str]) -> None:
        fitted.append(message)
        texts.append(paragraphs)

    for message in messages if traits.parallel_calls else _one_call_at_a_time(messages):
        role, content = message["role"], message["content"]
        if role == "developer" and role not in traits.roles:
            role = "system"
        elif role == "tool" and not traits.tool_results:
            role, content = "user", f"{_RESULT}\n{content}\n{_END_RESULT}"
        previous = fitted[-1]["role"] if fitted else None
        if role != "system" or (traits.later_system if fitted else traits.first_system):
            if reasoning := message.get("reasoning_content"):
                message = message | dict.fromkeys(traits.reasoning_keys, reasoning)
            if waiting and role == "assistant":
                add({"role": "user"}, waiting)
                waiting = []
            add(message | {"role": role}, [*waiting, content])
            waiting = []
        elif previous == "system":
            texts[-1].append(content)
        elif previous in ("user", "tool"):
            # A user message of its own would end the tool loop, whose reasoning templates then
            # drop. Moving it to the first message would change the prefix that is cached.
            texts[-1].append(as_reminder(content))
        else:
            waiting.append(as_reminder(content) if fitted else content)
    if waiting:
        add({"role": "user"}, waiting)
    fitted = [_saying(*each) for each in zip(fitted, texts, strict=True)]
    if traits.alternates:
        fitted = _alternating(fitted)
    start = sum(1 for _ in takewhile(lambda message: message["role"] == "system", fitted))
    if _lacks_question(fitted[start:], traits):
        fitted.insert(start, {"role": "user", "content": ""})
    return fitted


def _saying(message: Message, paragraphs: Iterable[str]) -> Message:
    return message | {"content": "\n\n".join(filter(None, paragraphs))}


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call a message of its own, which its result follows."""
    moved: set[int] = set()
    for at, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield from [] if at in moved else [message]
            continue
        after = takewhile(lambda n: messages[n]["role"] == "tool", range(at + 1, len(messages)))
        results = {str(messages[n].get("tool_call_id")): n for n in after}
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if (found := results.pop(str(call.get("id")), None)) is not None:
                moved.add(found)
                yield messages[found]


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins the messages of one role that follow each other, except for tool results."""
    joined = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = [*group]
        calls = [call for message in run for call in message.get("tool_calls", ())]
        last = run[-1] | ({"tool_calls": calls} if calls else {})
        joined += run if role == "tool" else [_saying(last, (each["content"] for each in run))]
    return joined


def _lacks_question(turns: list[Message], traits: Traits) -> bool:
    """Whether the template needs a user's message before these. An agent may have trimmed it."""
    first = turns[0]["role"] if turns else None
    if traits.alternates:
        return first != "user"
    # Qwen's templates take a user's message that is one whole tool response for a tool's.
    asked = (each["content"].strip() for each in turns if each["role"] == "user")
    return traits.needs_user and (
        first == "tool"
        or all(text.startswith(_RESULT) and text.endswith(_END_RESULT) for text in asked)
    )


def as_reminder(text: str) -> str:
    """Marks a system text inside another role's message, as coding agents do."""
    return text and f"<system-reminder>\n{text}\n</system-reminder>"
