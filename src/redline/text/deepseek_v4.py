"""DeepSeek-V4's chat encoding, for which no Jinja template is published."""

# The format's own marks are full-width bars.
# ruff: noqa: RUF001

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from redline.spec.errors import RequestError

_START, _END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT, _REMINDER = "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>"
_TASKS = ("action", "query", "authority", "domain", "title", "read_url")


def _tag(name: str, attributes: str, body: str) -> str:
    return f"<｜DSML｜{name}{attributes}>{body}</｜DSML｜{name}>"


def _lines(*lines: str) -> str:
    return "\n" + "\n".join(lines) + "\n"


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


@dataclass
class _Turn:
    """The user's messages and tool results that follow each other make one turn."""

    role: str
    paragraphs: list[str]
    has_tools: bool = False
    task: str | None = None
    reasoning: str = ""
    results: list[tuple[int, int]] = field(default_factory=list)  # paragraph, and its call's rank


def encode_chat(context: Mapping[str, Any]) -> str:
    """Takes what a template would: `messages`, `add_generation_prompt`, `tools` and the rest."""
    thinking = _flag(context, "thinking", _flag(context, "enable_thinking", False))
    if thinking and context.get("reasoning_effort") == "max":
        raise RequestError("reasoning_effort", "max is not supported for this model; use high")
    turns = _turns(_with_tools(context["messages"], context.get("tools")))
    asking = [at for at, turn in enumerate(turns) if turn.role in ("user", "developer")]
    # Earlier reasoning is forgotten, with the developer's earlier turns, unless there are tools.
    remembers = any(turn.has_tools for turn in turns) or not _flag(context, "drop_thinking", True)
    recent = 0 if remembers or not asking or not thinking else asking[-1]
    earlier = [turn for turn in turns[:recent] if turn.role != "developer"]
    turns, recent = earlier + turns[recent:], len(earlier)

    text = [_START]
    for at, turn in enumerate(turns):
        thinks, body = thinking and at >= recent, "\n\n".join(turn.paragraphs)
        if turn.role == "assistant":
            reasons = thinks and not (at and turns[at - 1].task)
            text += [f"{turn.reasoning}</think>" if reasons else "", body, _END]
        else:
            text += [{"system": "", "latest_reminder": _REMINDER}.get(turn.role, _USER), body]
        following = turns[at + 1].role if at + 1 < len(turns) else None
        if following in ("assistant", "latest_reminder") or (
            following is None and context["add_generation_prompt"]
        ):
            text += _handover(turn, thinking if turn.task else thinks)
    return "".join(text)


def _handover(turn: _Turn, thinks: bool) -> Iterator[str]:
    """What stands between a turn and its answer."""
    if turn.task == "action" or (not turn.task and turn.role in ("user", "developer")):
        yield _ASSISTANT + ("<think>" if thinks else "</think>")
    if turn.task:
        yield f"<｜{turn.task}｜>"


def _flag(context: Mapping[str, Any], name: str, default: bool) -> bool:
    value = context.get(name)
    if not isinstance(value, bool | None):
        raise RequestError(f"chat_template_kwargs.{name}", "must be true or false")
    return default if value is None else value


def _with_tools(messages: list[dict[str, Any]], tools: Any) -> list[dict[str, Any]]:
    """The request's tools belong to the system message that opens it."""
    if not tools:
        return messages
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    return [messages[0] | {"tools": tools}, *messages[1:]]


def _turns(messages: list[dict[str, Any]]) -> list[_Turn]:
    turns: list[_Turn] = []
    ranks: dict[str, int] = {}  # of the latest tool calls, by id
    for message in messages:
        role, content, task = message["role"], message["content"], message.get("task")
        if task not in (None, *_TASKS):
            raise RequestError("messages", f"a task must be one of {', '.join(_TASKS)}")
        is_result = role in ("tool", "function")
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
            if not isinstance(turn.reasoning, str):
                raise RequestError("messages", "reasoning_content must be a string")
            if calls := message.get("tool_calls"):
                ranks = {str(call["id"]): rank for rank, call in enumerate(calls) if "id" in call}
                turn.paragraphs.append(_calls(*(_call(call["function"]) for call in calls)))
        elif role in ("system", "developer") and message.get("tools"):
            turn.has_tools = True
            turn.paragraphs += [*_BEFORE_SCHEMAS, _schemas(message["tools"]), _AFTER_SCHEMAS]
    for turn in turns:  # results take the order of their calls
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


def _schemas(tools: Any) -> str:
    if not isinstance(tools, list) or not all(
        isinstance(tool, dict) and isinstance(tool.get("function"), dict) for tool in tools
    ):
        raise RequestError("tools", "must be a list of objects that each have a `function`")
    return "\n".join(_json(tool["function"]) for tool in tools)
