"""What the readers of tool calls share, whatever their syntax."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

from redline.text.calls.tools import Tool
from redline.text.scanner import Reading, Scanner
from redline.text.syntaxes import Syntax


class CallOutput(Protocol):
    """Receives the calls that a reader finds. `ReplyParser` implements it."""

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self, *, whole: bool) -> None: ...


class CallReader(ABC):
    """Reads the calls in one reply for `ReplyParser`, which finds the marks that open blocks.

    A reader writes each call's arguments as JSON, without the outer braces. The output adds the
    closing brace only to a whole call, so no client can parse a call that was misread.
    """

    def __init__(
        self,
        scanner: Scanner,
        output: CallOutput,
        syntax: Syntax,
        tools: Mapping[str, Tool],
        *,
        parallel: bool,
    ) -> None:
        self._scanner, self._output, self._syntax = scanner, output, syntax
        self._tools, self._parallel = tools, parallel
        self.open_quote = False  # an argument held the start of another call, and not its end

    @abstractmethod
    def read_block(self, *, bare: bool) -> Reading[bool]:
        """Reads the calls after an opening mark, and the closing mark. False if no call follows.

        A `bare` block has no opening mark, so it counts only if it calls an offered tool.
        """

    @abstractmethod
    def read_name(self) -> Reading[str]:
        """Reads the tool's name after an opening mark. Empty if no call starts there."""

    @abstractmethod
    def read_unmarked_start(self) -> Reading[str]:
        """Like `read_name`, but the name counts only if arguments or the call's end follow it."""

    def _skip_block_close(self) -> Reading[None]:
        yield from self._scanner.try_accept(self._syntax.close.strip() or "</tool_call>")
