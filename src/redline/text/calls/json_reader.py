"""Reads tool calls that are JSON objects with a name and arguments: Qwen3, Granite and Llama 3."""

import json
from dataclasses import dataclass, field

from redline.text.calls.literals import json_kind
from redline.text.calls.reader import CallReader
from redline.text.calls.tools import NAME
from redline.text.scanner import WHITESPACE, Reading, discard

_ARGUMENT_KEYS = ("arguments", "parameters")
_LABEL_KEYS = ("type", "id")  # models copy these from OpenAI's format


@dataclass
class _Call:
    name: str = ""
    has_arguments: bool = False
    pieces: list[str] = field(default_factory=list)  # the arguments' JSON, from its `{` on
    other_keys: list[str] = field(default_factory=list)
    readable: bool = True


class JsonReader(CallReader):
    """Streams the arguments as the model wrote them, and checks them when the call ends."""

    def read_block(self, *, bare: bool) -> Reading[bool]:
        """A block is one object, a list of them, or several with commas or semicolons between."""
        scanner = self._scanner
        in_list = yield from scanner.accept("[")
        if not (yield from self._call(bare)):
            return False
        while self._parallel:
            position = scanner.position
            yield from scanner.accept(",", ";")
            if not (yield from self._call(bare)):
                if not (scanner.cut and scanner.exhausted):
                    scanner.seek(position)
                if in_list:
                    yield from scanner.accept(",")
                    yield from scanner.accept("]")
                yield from self._skip_block_close()
                break
        return True

    def read_name(self) -> Reading[str]:
        scanner = self._scanner
        yield from scanner.accept("[")
        for mark in "{", '"name"', ":", '"':
            if not (yield from scanner.accept(mark)):
                return ""
        return (yield from scanner.run(NAME))

    def read_unmarked_start(self) -> Reading[str]:
        name = yield from self.read_name()
        for mark in '"', ",", f'"{self._syntax.arguments_key}"':
            if not (name and (yield from self._scanner.accept(mark))):
                return ""
        return name

    def _call(self, bare: bool) -> Reading[bool]:
        scanner, call = self._scanner, _Call()
        if not (yield from scanner.accept("{")):
            return False
        yield from scanner.spaces()
        while (yield from scanner.sees('"')):
            key = yield from self._string()
            if key is None or not (yield from scanner.accept(":")):
                call.readable = False
                break
            if key == "name" and not call.name:
                name = yield from self._string()
                if not (name and NAME.fullmatch(name)) or (bare and name not in self._tools):
                    return False
                call.name = name
                self._output.begin_call(name)
                self._output.add_arguments("".join(call.pieces)[1:].removesuffix("}"))
            elif key in _ARGUMENT_KEYS and not call.has_arguments:
                yield from self._arguments(call)
            elif bare and not call.name and key not in _LABEL_KEYS:
                return False
            else:
                call.other_keys.append(key)
                yield from scanner.json_value(discard)
            yield from scanner.accept(",")
            yield from scanner.spaces()
        if call.name:
            self._output.end_call(whole=(yield from self._is_whole(call)))
        return bool(call.name)

    def _arguments(self, call: _Call) -> Reading[None]:
        scanner, pieces = self._scanner, call.pieces
        call.has_arguments = True

        def add(piece: str) -> None:
            # A `}` is held back until more follows, because it may be the object's last.
            if call.name and pieces:
                self._output.add_arguments("}" * pieces[-1].endswith("}") + piece.removesuffix("}"))
            pieces.append(piece)

        yield from scanner.spaces()
        if (yield from scanner.peek()) == "{":
            yield from scanner.json_value(add)
        elif not (yield from scanner.skip("null", '""', "[]")):
            text = ((yield from self._string()) or "").strip(WHITESPACE)  # a quoted object
            call.readable &= text.startswith("{") and json_kind(text) == "object"
            if call.readable:
                add("{")
                add(text[1:])

    def _is_whole(self, call: _Call) -> Reading[bool]:
        """Reads the end of the call's object, where the model may have left braces out."""
        scanner, tool = self._scanner, self._tools.get(call.name)
        closed = yield from scanner.accept("}")
        marked = not closed and (yield from scanner.sees("</tool_call>", *self._syntax.opens))
        stopped = call.has_arguments and scanner.exhausted and not scanner.cut
        if not (call.readable and (closed or marked or stopped or (yield from scanner.sees("]")))):
            return False
        for key in call.other_keys:  # these may be arguments in the wrong place
            if key in ("name", *_ARGUMENT_KEYS) or (tool and key in tool.keys):
                return False
            if key not in _LABEL_KEYS and not call.has_arguments:
                return False
        text = "".join(call.pieces) or "{}"
        if json_kind(text):
            return True
        if marked and json_kind(text + "}"):
            self._output.add_arguments("}" * text.endswith("}"))
            return True
        return False

    def _string(self) -> Reading[str | None]:
        """Reads a JSON value, and returns it if it is a string."""
        pieces: list[str] = []
        yield from self._scanner.json_value(pieces.append)
        if json_kind(text := "".join(pieces)) != "string":
            return None
        # An escape can spell half of a surrogate pair, which UTF-8 cannot carry.
        return json.loads(text).encode(errors="replace").decode()
