"""Remembers the token ids of the pieces of long prompts."""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator

from redline.spec.cancellation import check_cancelled
from redline.text.incremental.cuts import Cutter
from redline.text.tokenizer import Tokenizer

MAX_BYTES = 2**27  # about 280 conversations of 100,000 tokens
_ENTRY_BYTES = 256  # a key, the header of its value, and their place in the dictionary
_SHORTEST_PIECE, _LONGEST_PIECE = 256, 2048  # characters; see `Cutter.pieces`
_BATCH_CHARACTERS = 2**17  # are tokenized at once, since that takes up to 400 bytes for a token


class TokenCache:
    """Tokenizes prompts piece by piece, and keeps the ids of the most recently used pieces.

    `InputProcessor` owns one, and request threads share it. The ids are always those of
    `Tokenizer.encode`. A piece is found only in the scope that stored it, because a hit shows in
    the time that a request takes. It keeps a hash of each piece, and no text.
    """

    def __init__(self, tokenizer: Tokenizer, max_bytes: int = MAX_BYTES) -> None:
        self.held_bytes = 0
        self._tokenizer, self._max_bytes = tokenizer, max_bytes
        self._cutter = Cutter(tokenizer)
        self._ids: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def encode(
        self, text: str, scope: bytes | None, limit: int, *, add_special_tokens: bool = True
    ) -> "array[int] | None":
        """Returns the ids, or None as soon as it is clear that they are far more than `limit`.

        All scopes must have one length. Without a scope, nothing is looked up or stored.
        """
        tokenizer = self._tokenizer
        if len(text) > limit * tokenizer.longest_token:
            return None
        if len(text) <= _LONGEST_PIECE or (around := tokenizer.around_text) is None:
            if tokenizer.far_exceeds(text, limit):
                return None
            return array("i", tokenizer.encode(text, add_special_tokens=add_special_tokens))
        before, after = around if add_special_tokens else ([], [])
        ids = array("i", before)
        for pieces in _batches(self._cutter.pieces(text, _SHORTEST_PIECE, _LONGEST_PIECE)):
            check_cancelled()
            if len(ids) > 2 * limit or (found := self._encode(pieces, scope, limit)) is None:
                return None
            ids.frombytes(b"".join(found))
        ids.extend(after)
        return ids

    def clear(self) -> None:
        with self._lock:
            self._ids.clear()
            self.held_bytes = 0

    def _encode(self, pieces: list[str], scope: bytes | None, limit: int) -> list[bytes] | None:
        keys = [hashlib.sha256((scope or b"") + piece.encode()).digest() for piece in pieces]
        found = {} if scope is None else self._look_up(keys)
        missing = {key: piece for key, piece in zip(keys, pieces, strict=True) if key not in found}
        if missing:
            if any(self._tokenizer.far_exceeds(piece, limit) for piece in missing.values()):
                return None
            rows = self._tokenizer.encode_each([*missing.values()])
            new = {key: array("i", row).tobytes() for key, row in zip(missing, rows, strict=True)}
            found |= new
            if scope is not None:
                self._store(new)
        return [found[key] for key in keys]

    def _look_up(self, keys: list[bytes]) -> dict[bytes, bytes]:
        with self._lock:
            found = {key: self._ids[key] for key in keys if key in self._ids}
            for key in found:
                self._ids.move_to_end(key)
        return found

    def _store(self, new: dict[bytes, bytes]) -> None:
        with self._lock:
            for key, ids in new.items():
                if key not in self._ids:  # another thread may have stored it meanwhile
                    self._ids[key] = ids
                    self.held_bytes += len(ids) + _ENTRY_BYTES
            while self.held_bytes > self._max_bytes:
                self.held_bytes -= len(self._ids.popitem(last=False)[1]) + _ENTRY_BYTES


def _batches(pieces: Iterator[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
