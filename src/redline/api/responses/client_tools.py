"""OpenAI's built-in tools that the client runs.

A request gives only their type, because OpenAI's models know them. Other models get these
definitions, and a grammar makes each call fit the item that the client expects.
"""

from typing import NamedTuple

from redline.engine.frontend.openai.call import Json


class ClientTool(NamedTuple):
    holder: str  # the field of a call's item that has the arguments
    description: str
    parameters: Json
    fixed: Json  # what the holder has beside the model's arguments


def _object(required: int, **properties: Json) -> Json:
    """The first `required` properties must be given."""
    return {"type": "object", "properties": properties, "required": [*properties][:required]}


_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_STRINGS = {"type": "array", "items": _STRING}

CLIENT_TOOLS = {
    "shell": ClientTool(
        "action",
        "Runs shell commands, one after the other, and returns their output.",
        _object(1, commands=_STRINGS, timeout_ms=_INTEGER, max_output_length=_INTEGER),
        {},
    ),
    "local_shell": ClientTool(
        "action",
        "Runs a program, and returns its output. `command` lists the program and its arguments.",
        _object(1, command=_STRINGS, working_directory=_STRING, timeout_ms=_INTEGER),
        {"type": "exec", "env": {}},
    ),
    "apply_patch": ClientTool(
        "operation",
        "Creates, updates or deletes a file. To create one, give its lines in `diff`, each after "
        "a `+`. To update one, give hunks that start with a line `@@`, and whose other lines start "
        "with a space (context), `-` (removed) or `+` (added). To delete one, leave `diff` empty.",
        _object(
            3,
            type=_STRING | {"enum": ["create_file", "update_file", "delete_file"]},
            path=_STRING,
            diff=_STRING,
        ),
        {},
    ),
    # The client usually describes this one itself.
    "tool_search": ClientTool(
        "arguments", "Finds more tools, which can then be called.", _object(1, query=_STRING), {}
    ),
}
