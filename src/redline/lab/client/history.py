"""Builds each turn's whole prompt in the sender, from what the turn adds and what came before."""

import hashlib
import math
from array import array
from itertools import chain
from typing import Any

import msgspec

from redline.lab.client.request_format import Block, Prompt, Turn, continued
from redline.lab.client.target import Api

TABLE_SIZE = 2**16


class Speller(msgspec.Struct, frozen=True):
    """Turns a block into random words or token ids. One key always gives the same ones.

    An agent's prompts add up to billions of tokens, so their text is made only as they are sent. A
    shorter block is the start of a longer one with the same key.
    """

    table: list[str] | list[int]  # TABLE_SIZE words or ids, drawn with the run's salt
    tokens_per_word: float = 1.0

    def spell(self, block: Block) -> str | list[int]:
        count = math.ceil(words := block.tokens / self.tokens_per_word)
        places = array("H", hashlib.shake_128(block.key.encode()).digest(2 * count))
        drawn: list[Any] = list(map(self.table.__getitem__, places))
        if not isinstance(drawn[0], str):
            return drawn
        # The last word is cut, or the rounding of many short blocks would add up.
        drawn[-1] = drawn[-1][: max(round(len(drawn[-1]) * (words - count + 1)), 1)]
        return "".join(drawn)


class History(msgspec.Struct):
    """How far one conversation has come.

    The load generator updates it at each turn, and can hand it to a later job that goes on from
    there.
    """

    turns: int = 0  # how many turns have had their reply
    prompt: Prompt = ""  # the latest turn's whole prompt
    tokens: int = 0  # the client's count of that prompt, and of its reply once that has come
    reply_text: str = ""
    reply_ids: list[int] = []
    pieces: list[Any] = []  # each block's text, in the latest turn that replaced the history

    def add_turn(self, turn: Turn, api: Api, speller: Speller | None) -> Prompt:
        """Returns the turn's whole prompt."""
        added = turn.prompt
        if speller:
            pieces: list[Any] = list(map(speller.spell, turn.blocks))
            if turn.kept is not None:
                pieces = self.pieces = self.pieces[: turn.kept] + pieces
            added = "".join(pieces) if isinstance(pieces[0], str) else list(chain(*pieces))
        if self.turns and turn.kept is None:
            self.prompt = continued(api, self.prompt, self.reply_text, self.reply_ids, added)
            self.tokens += turn.prompt_tokens
        else:
            self.prompt, self.tokens = added, turn.prompt_tokens
        return self.prompt

    def add_reply(self, text: str, ids: list[int], tokens: int) -> None:
        self.turns += 1
        self.tokens += tokens
        self.reply_text, self.reply_ids = text, ids
