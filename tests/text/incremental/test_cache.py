import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from redline.text.incremental.cache import TokenCache
from redline.text.tokenizer import Tokenizer

LIMIT = 10**6


class Counting(Tokenizer):
    characters = 0

    def encode_each(self, texts):
        self.characters += sum(map(len, texts))
        return super().encode_each(texts)


@pytest.fixture
def library():
    vocab = {letter: at for at, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(models.BPE(vocab | {"Ġa": 256}, [("Ġ", "a")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(["<s>", "<turn>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    return backend


@pytest.fixture
def tokenizer(library, tmp_path):
    library.save(str(tmp_path / "tokenizer.json"))
    return Counting(tmp_path)


def turns(count, seed=0, mark="<turn>"):
    rng = random.Random(seed)
    lengths = rng.choices([20, 100, 1000], k=count)
    return [mark + "".join(rng.choices("aabc é\n", k=length)) for length in lengths]


def tokenized(cache, tokenizer, text, scope=b"a"):
    """How many characters of the text the cache had to tokenize."""
    before = tokenizer.characters
    assert cache.encode(text, scope, LIMIT).tolist() == tokenizer.encode(text)
    return tokenizer.characters - before


@pytest.mark.parametrize("special", [True, False])
def test_each_turn_of_a_conversation_has_the_librarys_ids(library, tokenizer, special):
    cache, text = TokenCache(tokenizer), ""
    for turn in turns(30):
        text += turn
        ids = cache.encode(text, b"a", LIMIT, add_special_tokens=special)
        assert ids.tolist() == library.encode(text, add_special_tokens=special).ids


@pytest.mark.parametrize("mark", ["<turn>", "User: "])
def test_only_the_end_of_a_growing_text_is_tokenized(tokenizer, mark):
    cache, text = TokenCache(tokenizer), "".join(turns(400, mark=mark))
    assert tokenized(cache, tokenizer, text) == len(text)
    assert tokenized(cache, tokenizer, text) == 0
    assert 500 <= tokenized(cache, tokenizer, text + "a" * 500) < 3000


def test_a_change_to_an_early_message_leaves_the_later_ones_cached(tokenizer):
    cache, history = TokenCache(tokenizer), turns(200)
    tokenized(cache, tokenizer, "".join(history))
    history[3] += "changed"
    assert 0 < tokenized(cache, tokenizer, "".join(history)) < 2000


def test_a_piece_is_found_only_in_its_own_scope(tokenizer):
    cache, text = TokenCache(tokenizer), "".join(turns(20))
    scopes = [b"a", b"b", None, None, b"a", b"b"]
    assert [tokenized(cache, tokenizer, text, each) for each in scopes] == [len(text)] * 4 + [0, 0]
    cache.clear()
    assert cache.held_bytes == 0 and tokenized(cache, tokenizer, text) == len(text)


def test_the_least_recently_used_pieces_leave_a_full_cache(tokenizer):
    busy, idle, new = ("".join(turns(20, seed))[:5000] for seed in range(3))
    cache = TokenCache(tokenizer, max_bytes=55_000)
    for text in busy, idle, busy, new:
        tokenized(cache, tokenizer, text)
        assert 0 < cache.held_bytes <= 55_000
    assert tokenized(cache, tokenizer, busy) == 0 < tokenized(cache, tokenizer, idle)


def test_threads_share_a_cache_that_is_too_small_for_them(tokenizer):
    cache, texts = TokenCache(tokenizer, 30_000), ["".join(turns(20, at % 3)) for at in range(24)]
    with ThreadPoolExecutor(4) as pool:
        rows = [*pool.map(lambda text: cache.encode(text, b"a", LIMIT).tolist(), texts)]
    assert rows == [*map(tokenizer.encode, texts)] and 0 < cache.held_bytes <= 30_000


@pytest.mark.parametrize("unit", ["word ", "1"])
def test_a_text_far_over_the_limit_is_not_tokenized_in_full(tokenizer, unit):
    tokenizer.longest_token = 1000
    assert TokenCache(tokenizer).encode(unit * 10**6, b"a", 10_000) is None
    assert tokenizer.characters < 200_000
