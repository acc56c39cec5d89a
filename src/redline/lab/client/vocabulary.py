"""Makes random text or ids of a given length in tokens, with or without the model's tokenizer."""

import functools
import math
import random
import re
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from redline.lab.client.history import TABLE_SIZE, Speller
from redline.lab.client.model_files import config_size, fetch_tokenizer, local_folder
from redline.lab.client.server_facts import ServerFacts
from redline.lab.client.target import Target
from redline.spec.errors import CheckpointError, SettingError
from redline.spec.model_config import read_json

if TYPE_CHECKING:
    from redline.text.chat_template import ChatTemplate


# Each of these words is one token in common vocabularies. They all have four letters, so that other
# tokenizers also give each about the same number of tokens.
_WORD_LIST = """
able also area army away baby back ball band bank base bear beat best bill bird blue boat body book
born both call came camp card care case cell city club cold come cook cool copy core cost dark data
date dead deal deep does done door down draw drop each east easy edge else even ever face fact fail
fair fall farm fast fear feel feet file fill film find fine fire firm fish five flat flow food foot
form four free from full game gave girl give goal gold good grow hair half hall hand hard have head
hear heat held help here high hold home hope host hour huge idea into iron item join jump just keep
kept kind king knew know lack land last late lead left less life like line link list live load long
look loss lost love made mail main make many mark mass mean meet mind miss mode more most move much
must name near need news next nice note once only open over page paid pain pair park part pass past
path pick plan play poor post pull push race rain rate read real rest rich ride ring rise risk road
rock role room root rule safe said sale same save seat seed seem self sell send ship shop shot show
side sign site size skin slow snow soft soil some song soon sort spot star stay step stop such sure
take talk task team tell term test text than that them then they this time told took tool town tree
trip true turn type unit upon used user very view vote wait walk wall want warm wave wear week well
went west what when wide wife wild will wind wish with wood word work year your
"""
_COMMON_WORDS = [f" {word}" for word in _WORD_LIST.split()]
_WORD = re.compile(rb" [A-Za-z]+")
_SEARCHED_IDS = 32768  # vocabularies list their commonest tokens first
_BYTE_IDS = 256  # every vocabulary has at least so many ids
_CHARACTERS_PER_TOKEN = 4


class Vocabulary:
    """The words and token ids that random prompts are made of.

    Given a tokenizer's `folder`, it uses that tokenizer's own one-token words, and its counts are
    exact. Otherwise it uses a built-in list of common words, and its counts are estimates.
    """

    def __init__(self, folder: Path | None = None, vocab: int | None = None) -> None:
        self._folder = folder
        self._tokenizer = None
        self._words = _COMMON_WORDS
        self._whole_words = True  # whether each word is exactly one token
        self.id_pool: range | list[int] = range(vocab or _BYTE_IDS)
        if folder is not None:
            from redline.text.tokenizer import Tokenizer

            self._tokenizer = tokenizer = Tokenizer(folder)
            spelled = {id_: tokenizer.token_bytes(id_) for id_ in range(_SEARCHED_IDS)}
            self.id_pool = [k for k, v in spelled.items() if v and k not in tokenizer.special_ids]
            words = [data.decode() for data in spelled.values() if _WORD.fullmatch(data)]
            words = [word for word in words if self.count(f"a{word}") == 2]
            self._whole_words = len(words) >= len(_COMMON_WORDS)
            self._words = words if self._whole_words else _COMMON_WORDS

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def added_tokens(self) -> int:
        """How many special tokens, such as BOS, the tokenizer adds to a text."""
        if self._tokenizer is None:
            return 0
        word = self._words[0]
        return max(len(self._tokenizer.encode(word)) - self.count(word), 0)

    def text(self, rng: random.Random, tokens: int) -> str:
        """Returns random text that starts with a space, so that texts can be joined.

        Without a tokenizer, each word is taken to be one token.
        """
        text = "".join(rng.choices(self._words, k=tokens))
        if self._whole_words or self._tokenizer is None:
            return text
        return self._tokenizer.decode(
            self._tokenizer.encode(text, add_special_tokens=False)[:tokens]
        )

    def ids(self, rng: random.Random, tokens: int) -> list[int]:
        return rng.choices(self.id_pool, k=tokens)

    def speller(self, rng: random.Random, ids: bool, scale: float = 1.0) -> Speller:
        """The server counts `scale` tokens for each of ours."""
        if ids:
            return Speller(self.ids(rng, TABLE_SIZE))
        if not self._whole_words:
            scale *= self.count("".join(self._words)) / len(self._words)
        return Speller(rng.choices(self._words, k=TABLE_SIZE), scale)

    def count(self, text: str) -> int:
        """Returns a text's length in tokens, which is an estimate if there is no tokenizer."""
        if self._tokenizer is None:
            return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def render_chat(self, messages: list[dict]) -> str:
        """Applies the chat template, but leaves out the BOS token, which the server adds again."""
        template, start = self._template
        return template.render(messages).removeprefix(start if self.added_tokens else "")

    @functools.cached_property
    def _template(self) -> tuple["ChatTemplate", str]:
        from redline.text.chat_template import load_chat_template

        folder, tokenizer = self._folder, self._tokenizer
        if folder and tokenizer and (template := load_chat_template(folder, tokenizer)):
            return template, tokenizer.named_tokens.get("bos_token", "")
        raise SettingError(
            "--apply-chat-template needs a --tokenizer with a chat template; "
            "a chat back end needs neither"
        )


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the prefix that two texts, or two sequences of ids, share."""
    ends = range(1, min(len(a), len(b)) + 1)
    return bisect_left(ends, True, key=lambda end: a[:end] != b[:end])


def find_vocabulary(target: Target, facts: ServerFacts) -> Vocabulary:
    """Uses --tokenizer, or else the served model's files if they are on this machine."""
    if target.tokenizer:
        return _vocabulary_in(fetch_tokenizer(target.tokenizer))
    names = facts.settings.get("tokenizer_path"), *facts.model_names(target)
    try:
        if folder := local_folder("tokenizer.json", *names):
            return _vocabulary_in(folder)
        if folder := local_folder("config.json", *names):
            return Vocabulary(vocab=config_size(read_json(folder / "config.json"), "vocab_size"))
    except CheckpointError:  # these files are optional, so a damaged one stops nothing
        pass
    return Vocabulary()


@functools.lru_cache(maxsize=2)
def _vocabulary_in(folder: Path) -> Vocabulary:
    return Vocabulary(folder)
