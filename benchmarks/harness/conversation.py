"""A coding agent's conversation, worded for each of the three chat routes."""

import json
import random
from typing import Any

Json = dict[str, Any]

_PARAMETERS = 4
_USER_EVERY = 25  # turns


class Conversation:
    """Its texts are slices of `source`, and its sizes are in characters.

    A turn has the assistant's reasoning and tool call, and the call's result.
    """

    def __init__(self, source: str, *, system: int, task: int, tools: int) -> None:
        self._source, self._rng = source, random.Random(0)
        self._system, self._task = self._text(system), self._text(task)
        self._tools = [self._tool(at) for at in range(tools)]
        self.turns: list[Json] = []

    def add_turn(self, size: int) -> None:
        at = len(self.turns)
        arguments = {"p0": self._text(40), "p1": self._text(size // 10), "p2": at}
        name = f"tool_{at % max(len(self._tools), 1)}"
        self.turns.append(
            {
                "thought": self._text(size // 10),
                "said": self._text(size // 40),
                "call": {"id": f"call_{at}", "name": name, "input": arguments},
                # One character outside Latin-1 makes Python store the whole prompt more widely.
                "result": f"\N{CHECK MARK} {self._text(size * 3 // 4)}",
                "user": self._text(200) if at % _USER_EVERY == _USER_EVERY - 1 else "",
            }
        )

    def chat(self) -> Json:
        messages: list[Json] = [{"role": "system", "content": self._system}]
        messages.append({"role": "user", "content": self._task})
        for turn in self.turns:
            call = turn["call"]
            function = {"name": call["name"], "arguments": json.dumps(call["input"])}
            calls = [{"id": call["id"], "type": "function", "function": function}]
            said = {"content": turn["said"], "reasoning_content": turn["thought"]}
            messages.append({"role": "assistant", **said, "tool_calls": calls})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": turn["result"]})
            messages += [{"role": "user", "content": turn["user"]}] * bool(turn["user"])
        tools = [{"type": "function", "function": tool} for tool in self._tools]
        return {"messages": messages, "tools": tools}

    def anthropic(self) -> Json:
        messages: list[Json] = [{"role": "user", "content": self._task}]
        for turn in self.turns:
            call = turn["call"]
            said = [{"type": "thinking", "thinking": turn["thought"], "signature": ""}]
            said += [{"type": "text", "text": turn["said"]}, {"type": "tool_use", **call}]
            heard = [{"type": "tool_result", "tool_use_id": call["id"], "content": turn["result"]}]
            heard += [{"type": "text", "text": turn["user"]}] * bool(turn["user"])
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": heard}]
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in self._tools
        ]
        return {"system": self._system, "messages": messages, "tools": tools}

    def responses(self) -> Json:
        items: list[Json] = [{"role": "user", "content": self._task}]
        for turn in self.turns:
            call, thought = turn["call"], {"type": "reasoning_text", "text": turn["thought"]}
            named = {"call_id": call["id"], "name": call["name"]}
            items += [
                {"type": "reasoning", "summary": [], "content": [thought]},
                {"role": "assistant", "content": turn["said"]},
                {"type": "function_call", **named, "arguments": json.dumps(call["input"])},
                {"type": "function_call_output", "call_id": call["id"], "output": turn["result"]},
            ]
            items += [{"role": "user", "content": turn["user"]}] * bool(turn["user"])
        tools = [{"type": "function", **tool} for tool in self._tools]
        return {"instructions": self._system, "input": items, "tools": tools}

    def _text(self, characters: int) -> str:
        start = self._rng.randrange(len(self._source) - characters)
        return self._source[start : start + characters]

    def _tool(self, at: int) -> Json:
        properties = {
            f"p{n}": {"type": "integer" if n == 2 else "string", "description": self._text(150)}
            for n in range(_PARAMETERS)
        }
        parameters = {"type": "object", "properties": properties, "required": ["p0"]}
        return {"name": f"tool_{at}", "description": self._text(1000), "parameters": parameters}
