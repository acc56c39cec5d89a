"""Turns tokens into text as they arrive."""

from codecs import utf_8_decode

from redline.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes one sequence's tokens for its `RequestState`.

    It holds back the bytes of an unfinished character, so text that it has returned never changes.
    `keep_markup` keeps the special tokens that mark reasoning and tool calls, for the parser.
    """

    __slots__ = ("_pending", "_skipped", "_token_bytes")

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool, keep_markup: bool = False
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        special = tokenizer.control_ids if keep_markup else tokenizer.special_ids
        self._skipped = special if skip_special_tokens else frozenset()
        self._pending = b""

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        data = self._pending + self._token_bytes(token)
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def finish(self) -> str:
        """A character that was never completed ends the text as U+FFFD, as in a whole decode."""
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")
