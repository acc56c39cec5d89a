"""Counts the tokens of open reasoning in a text that no `ReplyParser` reads."""

from collections.abc import Sequence

from redline.text.syntaxes import END_THINK, THINK
from redline.text.tokenizer import Tokenizer

_OPEN, _CLOSE = THINK.encode(), END_THINK.encode()


class ReasoningMarks:
    """Follows `<think>` and `</think>` through a prompt and its completion, however they are cut.

    Outside of chat, a `RequestState` with a budget has one. As in SGLang and vLLM, reasoning that
    the prompt holds counts too.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self.spent: int | None = None  # the tokens since `<think>`; None outside of reasoning
        self._spell = tokenizer.token_bytes
        text = b"".join(map(self._spell, prompt))
        self._tail = text[1 - len(_CLOSE) :]
        if (opened := text.rfind(_OPEN)) > text.rfind(_CLOSE):
            self.spent, left = 0, len(text) - opened - len(_OPEN)
            for token in reversed(prompt):
                if (left := left - len(self._spell(token))) < 0:
                    break
                self.spent += 1

    def add(self, token: int) -> None:
        text = self._tail + self._spell(token)
        opened, closed = (
            text.rfind(m, max(len(self._tail) - len(m) + 1, 0)) for m in (_OPEN, _CLOSE)
        )
        self._tail = text[1 - len(_CLOSE) :]
        if closed > opened:
            self.spent = None
        elif self.spent is not None:
            self.spent += 1
        elif opened >= 0:
            self.spent = 0
