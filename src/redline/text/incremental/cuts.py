"""Finds where a text can be cut, so that its pieces' ids join into the ids of the whole text.

The `tokenizers` library first splits a text at its added tokens, and then treats each part alone.
So the start of an added token is such a place, unless the library might not match that token there.
The end of a word is another, for the pre-tokenizers that are known to split there.
"""

# The lists of characters hold full-width punctuation, which ruff takes for typing mistakes.
# ruff: noqa: RUF001

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache

from tokenizers import AddedToken

from redline.text.tokenizer import Step, Tokenizer

# Only added tokens of this shape are used. Since one starts with punctuation and has no whitespace,
# a cut before it does not change how an earlier token's `single_word` or `rstrip` applies.
_BRACKETED = re.compile(r"<[^\s<>]{1,64}>")
_WORD_END = re.compile("[A-Za-z\u4e00-\u9fa5][ \n，。]")  # the cut is between the two characters

# These regexes match every letter. No match continues from a letter to whitespace or punctuation,
# they never look behind, and they look ahead only after whitespace.
_CONTRACTIONS, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_PATTERNS = frozenset(
    "|".join(alternatives)
    for alternatives in (
        *(  # Qwen3; GLM and Llama 3
            (_CONTRACTIONS, r"[^\r\n\p{L}\p{N}]?\p{L}+", n, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES)
            for n in (r"\p{N}", r"\p{N}{1,3}")
        ),
        (  # Qwen3.5
            _CONTRACTIONS,
            r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
            _SPACES,
        ),
        (  # DeepSeek
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*",
            _SPACES,
        ),
    )
)
# DeepSeek first isolates runs of digits, and of CJK characters. No run spans the end of a word.
_RUN_PATTERNS = (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+")


class Cutter:
    """Cuts texts for one tokenizer. It keeps nothing of a text, and threads may share it.

    A cut depends only on the text since the previous cut. So a text that grows keeps its earlier
    pieces, and after a change in the middle the pieces agree again from the next long message.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        added, (normalizers, pre_tokenizers) = tokenizer.added_tokens, tokenizer.steps()
        self._added = {token.content: token for token in added}
        self._normalizes = bool(normalizers)
        self._is_boundary = cache(self._always_matches)
        self._cuts_words = (
            all(step["type"] == "NFC" for step in normalizers)
            and _splits_words(pre_tokenizers)
            and not any(map(_may_span_word_end, added))
        )

    def pieces(self, text: str, shortest: int, longest: int) -> Iterator[str]:
        """Cuts at the first added token after `shortest` characters, or word after `longest`."""
        start = token = 0
        while start < len(text):
            if token < start + shortest:
                token = self._next_token(text, start + shortest)
            word = self._cuts_words and _WORD_END.search(text, start + longest, token)
            end = word.start() + 1 if word else token
            yield text[start:end]
            start = end

    def _next_token(self, text: str, start: int) -> int:
        for found in _BRACKETED.finditer(text, start):
            if found[0] in self._added and self._is_boundary(found[0]):
                return found.start()
        return len(text)

    def _always_matches(self, content: str) -> bool:
        """Whether the library takes this text for its added token, whatever stands around it."""
        token = self._added[content]
        if token.lstrip or token.single_word or (token.normalized and self._normalizes):
            return False
        starts = tuple(content[:at] for at in range(1, len(content)))
        ends = tuple(content[at:] for at in range(1, len(content)))
        return not any(
            content in other or other in content or other.endswith(starts) or other.startswith(ends)
            for other in self._added
            if other != content
        )


def _may_span_word_end(token: AddedToken) -> bool:
    spellings = token.content, unicodedata.normalize("NFC", token.content)
    return token.rstrip or token.single_word or any(map(_WORD_END.search, spellings))


def _splits_words(steps: Sequence[Step]) -> bool:
    """Whether the pre-tokenizer splits at each `_WORD_END`, and treats the two sides alone."""
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        return False
    splits = steps[-1]["use_regex"]
    for step in steps[:-1]:
        match step:
            case {"behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
                pattern = pattern.replace("\r", r"\r").replace("\n", r"\n")
                if pattern not in _WORD_PATTERNS and pattern not in _RUN_PATTERNS:
                    return False
                splits |= pattern in _WORD_PATTERNS
            case _ if step["type"] != "Digits":
                return False
    return bool(splits)
