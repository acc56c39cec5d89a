"""A checkpoint's tokenizer: text to ids, and each id to the bytes that it stands for."""

import json
import re
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import tokenizers

from redline.spec.cancellation import check_cancelled
from redline.spec.errors import CheckpointError
from redline.spec.files import decode_text
from redline.spec.model_config import read_json, refuse_lfs_pointer
from redline.text.syntaxes import MARKUP_TOKENS

Step = dict[str, Any]  # a normalizer or a pre-tokenizer, as tokenizer.json describes it

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_USUAL_CHARACTERS = 8  # ordinary text has fewer characters than this per token
# Encoding takes up to 400 bytes of memory for a token, so longer texts are counted in slices first.
_MAX_UNCOUNTED = 2**20
_SLICE = 2**16  # characters that `far_exceeds` encodes at a time

# Byte-level vocabularies spell a printable byte as itself, and number the rest from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    """Wraps the `tokenizers` library, reading tokenizer.json and its config files.

    The HTTP process has one, which its threads share. It never truncates or pads.
    """

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            data = path.read_bytes()
            refuse_lfs_pointer(path, data)
            self._backend = tokenizers.Tokenizer.from_buffer(decode_text(data).encode())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} cannot be read as a tokenizer: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()

        self.config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).is_file():
                self.config |= read_json(folder / name)
        self.named_tokens = _named_tokens(self.config)
        eos = self.named_tokens.get("eos_token")
        self.eos_id: int | None = self._backend.token_to_id(eos) if eos else None
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: list[tokenizers.AddedToken] = [*added.values()]
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        # The special tokens that are not the marks of reasoning or of tool calls.
        self.control_ids = self.special_ids - {*map(self._backend.token_to_id, MARKUP_TOKENS)}
        self.longest_token = max(map(len, self._backend.get_vocab()), default=1)

        self._byte_level = "ByteLevel" in repr(self._backend.decoder)
        self._byte_fallback = "ByteFallback" in repr(self._backend.decoder)
        self.token_bytes: Callable[[int], bytes] = cache(self._spell)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch calls release the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Encodes the texts on several threads, and adds no special tokens."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    @cached_property
    def around_text(self) -> tuple[list[int], list[int]] | None:
        """The ids that `add_special_tokens` puts before and after a text. None if it does more."""
        plain, whole = (self._backend.encode("a", add_special_tokens=add) for add in (False, True))
        own = [at for at, added in enumerate(whole.special_tokens_mask) if not added]
        repeats = len({*plain.ids}) < len(plain.ids)  # a post-processor can write the text twice
        if repeats or not own or whole.ids[own[0] : own[-1] + 1] != plain.ids:
            return None
        return whole.ids[: own[0]], whole.ids[own[-1] + 1 :]

    def steps(self) -> tuple[list[Step], list[Step]]:
        """The steps of the normalizer, and those of the pre-tokenizer."""
        return _steps(self._backend.normalizer), _steps(self._backend.pre_tokenizer)

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text surely has more than `tokens` tokens. It encodes only a part."""
        if len(text) > tokens * self.longest_token:
            return True
        if len(text) <= max(min(tokens * _USUAL_CHARACTERS, _MAX_UNCOUNTED), _SLICE):
            return False
        count = 0
        for start in range(0, len(text), _SLICE):
            check_cancelled()
            count += len(self.encode(text[start : start + _SLICE], add_special_tokens=False))
            if count > 2 * tokens:  # cutting the text into slices adds a few tokens
                return True
        return False

    def decode(self, ids: list[int], *, skip_special_tokens: bool = True) -> str:
        return self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]

    def token_name(self, token: int) -> str | None:
        """The token as the vocabulary spells it."""
        return self._backend.id_to_token(token)

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def _spell(self, token: int) -> bytes:
        """Returns the bytes that the token stands for when it is not the first of a text."""
        name = self._backend.id_to_token(token)
        if name is None:  # models pad their vocabulary beyond the tokenizer's
            return b""
        if self._byte_level:
            try:
                return bytes([_BYTE_OF_LETTER[letter] for letter in name])
            except KeyError:  # an added token is stored as plain text
                return name.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if self._backend.decoder is None:
            return f" {name}".encode()
        # Decoders strip the space from a text's first token, so another token goes first.
        return self._backend.decoder.decode(["a", name]).removeprefix("a").encode()


def _steps(component: Any) -> list[Step]:
    """A normalizer or a pre-tokenizer, as the list of its steps."""
    if component is None:
        return []
    step = json.loads(component.__getstate__())
    return step.get("normalizers", step.get("pretokenizers", [step]))


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which chat templates use as variables."""
    extra = config.get("extra_special_tokens")
    entries = {name: value for name, value in config.items() if name.endswith("_token")}
    entries |= extra if isinstance(extra, dict) else {}
    spelled = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in entries.items()
    }
    return {name: value for name, value in spelled.items() if isinstance(value, str)}
