"""DeepSeek-V4's chat encoding, for which no Jinja template is published.

The prompts are those of DeepSeek's own library, deepseek-recipe. That library has no `developer`
role, which follows the encoder in the model's repository instead.
"""

# The format's marks contain full-width bars, which ruff takes for typing mistakes.
# ruff: noqa: RUF001

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from redline.spec.errors import RequestError
from redline.text.template_traits import EFFORTS, Message, Traits, as_reminder

TRAITS = Traits(
    variables=frozenset(
        ("messages", "tools", "thinking", "reasoning_effort", "drop_thinking", "response_format")
    ),
    part_separator="\n\n",
)

_START, _END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT, _REMINDER = "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>"
_TASKS = ("action", "query", "authority", "domain", "title", "read_url")


def _tag(name: str, attributes: str, body: str) -> str:
    return f"<｜DSML｜{name}{attributes}>{body}</｜DSML｜{name}>"


def _lines(*lines: str) -> str:
    return "\n".join(["", *lines, ""])


def _parameter(name: str, string: str, value: str) -> str:
    return _tag("parameter", f' name="{name}" string="{string}"', value)


def _invoke(name: str, *lines: str) -> str:
    return _tag("invoke", f' name="{name}"', _lines(*lines))


def _calls(*invokes: str) -> str:
    return _tag("tool_calls", "", _lines(*invokes))


# The model was trained on exactly these words around its tools' schemas.
_BEFORE_SCHEMAS = (
    "## Tools",
    "You have access to a set of tools to help answer the user's question. You can invoke tools "
    'by writing a "<｜DSML｜tool_calls>" block like the following:',
    _calls(
        _invoke(
            "$TOOL_NAME", _parameter("$PARAMETER_NAME", "true|false", "$PARAMETER_VALUE"), "..."
        ),
        _invoke("$TOOL_NAME2", "..."),
    ),
    'String parameters should be specified as is and set `string="true"`. For all other types '
    '(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.',
    "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning "
    "inside <think>...</think> BEFORE any tool calls or final response.",
    "Otherwise, output directly after </think> with tool calls or final response.",
    "### Available Tool Schemas",
)
_AFTER_SCHEMAS = (
    "You MUST strictly follow the above defined tool name and parameter schemas to invoke tool "
    "calls.\n"
)
_BEFORE_FORMAT = (
    "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
)
_ANY_JSON = (
    "You are a helpful assistant designed to output JSON.\n## Response Format:\n\n"
    "Reply with JSON object ONLY."
)
# The prompt opens with one of these, which is how the model is told its reasoning effort.
_HIGH_EFFORT = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to "
    "resolve the root cause, rigorously stress-testing your logic against all potential paths, "
    "edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, "
    "considered alternative, and rejected hypothesis to ensure absolutely no assumption is left "
    "unchecked.\n\n"
)
_MAX_EFFORT = (
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: "
    "exhaustively decompose the problem into its most fundamental components, trace every causal "
    "chain to its root, and resolve the underlying cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles "
    "and are certain that no assumption remains unchecked and no error remains undiscovered.\n\n"
)
_EFFORT_PREFIXES = {
    **dict.fromkeys(("minimal", "low"), ""),
    **dict.fromkeys(("medium", "high", "xhigh"), _HIGH_EFFORT),
    "max": _MAX_EFFORT,
}


@dataclass
class _Turn:
    """The user's messages and tool results that follow each other make one turn."""

    role: str
    paragraphs: list[str]
    has_tools: bool = False
    task: str | None = None
    reasoning: str = ""
    results: list[tuple[int, int]] = field(default_factory=list)  # (paragraph, index of its call)


def encode_chat(context: Mapping[str, Any]) -> str:
    """Takes what a template would: `messages`, `add_generation_prompt`, `tools` and the rest."""
    thinking = _flag(context, "thinking", _flag(context, "enable_thinking", True))
    effort = context.get("reasoning_effort", "high")
    if effort not in EFFORTS:
        raise RequestError("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
    turns = _turns(_with_one_system_message(context))
    if context["add_generation_prompt"]:
        turns.append(_Turn("reply", []))
    # Only the last turn keeps its reasoning, unless there are tools.
    remembers = any(turn.has_tools for turn in turns) or not _flag(context, "drop_thinking", True)
    recent = 0 if remembers else len(turns) - 1

    text = [_START, _EFFORT_PREFIXES[effort] if thinking else ""]
    task = None  # that the previous turn asked for
    for at, turn in enumerate(turns):
        thinks, body = thinking and at >= recent, "\n\n".join(turn.paragraphs)
        if turn.role not in ("assistant", "reply"):
            text += [{"system": "", "latest_reminder": _REMINDER}.get(turn.role, _USER), body]
            task = turn.task or (task if turn.role == "latest_reminder" else None)
            continue
        text += _reply_opening(task, thinking if task else thinks)
        if turn.role == "assistant":
            text += [f"{turn.reasoning}</think>" if thinks and not task else "", body, _END]
        task = None
    return "".join(text)


def _reply_opening(task: str | None, thinks: bool) -> Iterator[str]:
    if task in (None, "action"):
        yield _ASSISTANT + ("<think>" if thinks else "</think>")
    if task:
        yield f"<｜{task}｜>"


def _flag(context: Mapping[str, Any], name: str, default: bool) -> bool:
    value = context.get(name)
    if not isinstance(value, bool | None):
        raise RequestError(f"chat_template_kwargs.{name}", "must be true or false")
    return default if value is None else value


def _with_one_system_message(context: Mapping[str, Any]) -> list[Message]:
    """The format has no mark for a later system message, so all of them open the prompt.

    The exception is one marked `in_place`, as Anthropic's API defines them. It becomes part of the
    user's turn, which keeps the cached prefix.
    """
    texts, tools, others = [], [*_tool_list(context.get("tools"))], []
    for message in context["messages"]:
        if message["role"] != "system":
            others.append(message)
        elif others and message.get("in_place"):
            others.append({"role": "user", "content": as_reminder(message["content"])})
        else:
            texts.append(message["content"])
            tools += _tool_list(message.get("tools"))
    system = {"role": "system", "content": "\n\n".join(filter(None, texts)), "tools": tools}
    return [system | {"format": _response_format(context.get("response_format"))}, *others]


def _response_format(wanted: Any) -> str:
    match wanted:
        case {"type": "json_object"}:
            return _ANY_JSON
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"schema": schema}:
            return _BEFORE_FORMAT + _json(schema)
    return ""


def _turns(messages: list[Message]) -> list[_Turn]:
    turns: list[_Turn] = []
    ranks: dict[str, int] = {}  # the index of each of the latest tool calls, by its id
    for message in messages:
        role, content, task = message["role"], message["content"], message.get("task")
        if task not in (None, *_TASKS):
            raise RequestError("messages", f"a task must be one of {', '.join(_TASKS)}")
        is_result = role == "tool"
        role = "user" if is_result else role
        if not (turns and turns[-1].role == role == "user" and not turns[-1].task):
            turns.append(_Turn(role, []))
        turn = turns[-1]
        turn.task = task
        if is_result:
            rank = ranks.get(str(message.get("tool_call_id")), 0)
            turn.results.append((len(turn.paragraphs), rank))
            content = f"<tool_result>{content}</tool_result>"
        turn.paragraphs.append(content)
        if role == "assistant":
            turn.reasoning = message.get("reasoning_content", "")
            if calls := message.get("tool_calls"):
                ranks = {str(call["id"]): rank for rank, call in enumerate(calls) if "id" in call}
                turn.paragraphs.append(_calls(*(_call(call["function"]) for call in calls)))
        elif role in ("system", "developer") and message.get("tools"):
            turn.has_tools = True
            turn.paragraphs += [*_BEFORE_SCHEMAS, _schemas(message["tools"]), _AFTER_SCHEMAS]
        if role == "system" and message["format"]:
            turn.paragraphs.append(message["format"])
    for turn in turns:  # tool results are listed in the order of their calls
        ordered = [turn.paragraphs[at] for at, _ in sorted(turn.results, key=lambda r: r[1])]
        for (at, _), result in zip(turn.results, ordered, strict=True):
            turn.paragraphs[at] = result
    return turns


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call(function: Mapping[str, Any]) -> str:
    parameters = (
        _parameter(name, "true", v) if isinstance(v, str) else _parameter(name, "false", _json(v))
        for name, v in function["arguments"].items()
    )
    return _invoke(function["name"], *parameters)


def _tool_list(tools: Any) -> list[dict[str, Any]]:
    if not isinstance(tools, list | None) or not all(
        isinstance(tool, dict) and isinstance(tool.get("function"), dict) for tool in tools or ()
    ):
        raise RequestError("tools", "must be a list of objects that each have a `function`")
    return tools or []


def _schemas(tools: Any) -> str:
    defaults = {"name": "", "description": "", "parameters": {}}
    return "\n".join(
        _json({key: tool["function"].get(key) or default for key, default in defaults.items()})
        for tool in _tool_list(tools)
    )
