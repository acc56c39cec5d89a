"""Rewords the tools of Anthropic's API, and the choice among them, as those of OpenAI's chat."""

import json

from redline.engine.frontend import fields
from redline.engine.frontend.fields import Fields
from redline.engine.frontend.openai.call import Json
from redline.engine.frontend.openai.content import paragraphs
from redline.engine.frontend.openai.tool_choice import MAX_TOOLS
from redline.spec.errors import RequestError

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_FILE_COMMANDS = (
    "`view` shows the file or folder at `path`, or only the lines of `view_range`. `create` writes "
    "`file_text`. `str_replace` replaces the one occurrence of `old_str` with `new_str`. `insert` "
    "adds `insert_text` after the line `insert_line`."
)


def _schema(required: list[str], strings: str, **others: Json) -> Json:
    properties = {name: {"type": "string"} for name in strings.split()} | others
    return {"type": "object", "properties": properties, "required": required}


def _file_schema(more_commands: list[str], more_strings: str, required: list[str]) -> Json:
    return _schema(
        required,
        f"command path file_text old_str new_str insert_text {more_strings}",
        command={
            "type": "string",
            "enum": ["view", "create", "str_replace", "insert", *more_commands],
        },
        insert_line={"type": "integer"},
        view_range={"type": "array", "items": {"type": "integer"}},
    )


# The client runs these tools, but sends no definition, since Anthropic's models know them. Each
# type ends in the date of its version.
_CLIENT_TOOLS = {
    "bash": {
        "description": "Runs `command` in a bash session that lasts. `restart` starts a new one.",
        "input_schema": _schema([], "command", restart={"type": "boolean"}),
    },
    "text_editor": {
        "description": f"Views and edits text files. {_FILE_COMMANDS}",
        "input_schema": _file_schema([], "", ["command", "path"]),
    },
    "memory": {
        "description": "Keeps notes between conversations, in files under /memories. "
        f"{_FILE_COMMANDS} `delete` removes `path`. `rename` moves `old_path` to `new_path`.",
        "input_schema": _file_schema(["delete", "rename"], "old_path new_path", ["command"]),
    },
}


def chat_tools(given: Fields) -> Json:
    """Returns chat's `tools`, `tool_choice` and `parallel_tool_calls`."""
    listed = fields.sequence("tools", given.get("tools") or [], MAX_TOOLS)
    tools = [as_function(Fields(tool, f"tools[{at}]")) for at, tool in enumerate(listed)]
    choice = given.object("tool_choice")
    kind, name = choice.string("type", "auto"), choice.string("name")
    if kind not in (*_CHOICES, "tool"):
        raise fields.mismatch(choice.path("type"), "auto, any, tool or none", kind)
    if kind == "tool" and any(tool.get("name") == name for tool in tools):
        raise RequestError(choice.path("name"), "names a tool that only Anthropic's servers run")
    return {
        "tools": tools,
        "tool_choice": _CHOICES.get(kind) or {"function": {"name": name}},
        "parallel_tool_calls": not choice.flag("disable_parallel_tool_use"),
    }


def as_function(given: Fields) -> Json:
    """A tool that has no schema here keeps its own type, for which chat leaves it out."""
    kind = given.string("type", "custom")
    if kind != "custom" and given.get("input_schema") is None:
        if not (known := _CLIENT_TOOLS.get(kind.rpartition("_")[0])):
            return {"type": kind, "name": given.get("name")}
        given = given.with_values(known)
    description = given.get("description")
    if examples := given.get("input_examples"):
        shown = f"Example inputs: {json.dumps(examples, ensure_ascii=False)}"
        description = paragraphs(description, shown)
    function = {
        "name": given.get("name"),
        "description": description,
        "parameters": given.object("input_schema").values,
        "strict": given.flag("strict") or None,
    }
    return {"type": "function", "function": fields.without_nulls(function)}
