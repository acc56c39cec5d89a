"""The pieces of a text have the ids that the `tokenizers` library gives to all of it."""

# ruff: noqa: RUF001

import itertools
import random

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from redline.text.incremental import cuts
from redline.text.tokenizer import Tokenizer

# Many of these overlap each other, or hold the end of a word.
ADDED = [
    *("<a>", "<b>", "</a>", "[c]", "<C>", "<é>", "<a><b>", "<a>b", "b<a>", "<b", "a>", "><"),
    *("ab", "a b", " <a>", "b\n", "  ", "\n", "字。", "<a b>", "\u212a a"),
]
ATOMS = [
    *"aabbAK   \n\n\t\r1234<>[]/_.'，。字字文カé▁\u0301\u0338\u00a0\u3000",
    *("'s", "e\u0301", "ﬁ", "<a>", "<b>", "</a>", "[c]", "<a>", "<b>", "a b", "字。"),
]
NORMALIZERS = [
    *(None, None, norm.Sequence([]), norm.NFC(), norm.NFC(), norm.NFKC(), norm.Lowercase()),
    norm.Strip(),
    norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]),
    norm.Replace(Regex(r"a\s+b"), "b"),
]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


def splitting(*patterns):
    return pre.Sequence([*(pre.Split(Regex(each), "isolated") for each in patterns), BYTES])


KNOWN = [
    pre.ByteLevel(add_prefix_space=False),
    pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]),
    *map(splitting, sorted(cuts._WORD_PATTERNS)),
    *(splitting(*cuts._RUN_PATTERNS, each) for each in sorted(cuts._WORD_PATTERNS)),
]
OTHERS = [
    *(None, BYTES, pre.ByteLevel(add_prefix_space=True), pre.Whitespace()),
    *(splitting(r"\w+ ?"), splitting(*cuts._RUN_PATTERNS)),
    *(
        pre.Metaspace(prepend_scheme=scheme, split=split)
        for scheme, split in itertools.product(("first", "always", "never"), (True, False))
    ),
]


def random_text(rng, more=()):
    return "".join(rng.choices([*ATOMS, *more], k=rng.randrange(1, 60)))


@pytest.fixture(scope="module")
def model():
    """Its merges cross every kind of boundary, so that a wrong cut changes the ids."""
    rng = random.Random(0)
    texts = [random_text(rng) for _ in range(300)]
    texts += [BYTES.pre_tokenize_str(text)[0][0] for text in texts]
    backend = tokenizers.Tokenizer(models.BPE(unk_token="?"))
    alphabet = [*pre.ByteLevel.alphabet()]
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    return backend.to_str()


def random_tokenizer(rng, model):
    backend = tokenizers.Tokenizer.from_str(model)
    backend.normalizer = rng.choice(NORMALIZERS)
    backend.pre_tokenizer = rng.choice(rng.choice([KNOWN, OTHERS]))
    odds = rng.choice([0, 0.1, 0.4])
    flags = "lstrip", "rstrip", "single_word", "normalized"
    contents = [*dict.fromkeys([*rng.sample(ADDED[:4], 2), *rng.sample(ADDED, rng.randrange(4))])]
    for content in contents:
        chosen = {flag: rng.random() < odds for flag in flags}
        if content.isspace():  # the library panics if such a token is stripped away
            chosen["lstrip"] = chosen["normalized"] = False
        backend.add_tokens([AddedToken(content, special=rng.random() < 0.5, **chosen)])
    return backend, contents


def pieces_and_ids(tokenizer, text, shortest=1, longest=0):
    pieces = [*cuts.Cutter(tokenizer).pieces(text, shortest, longest)]
    assert "".join(pieces) == text
    return pieces, [*itertools.chain(*tokenizer.encode_each(pieces))]


@pytest.mark.parametrize("count", [250, pytest.param(5000, marks=pytest.mark.slow)])
def test_pieces_join_into_the_whole_texts_ids_for_any_tokenizer(model, tmp_path, count):
    rng, made = random.Random(count), 0
    for _ in range(count):
        backend, contents = random_tokenizer(rng, model)
        backend.save(str(tmp_path / "tokenizer.json"), pretty=False)
        tokenizer = Tokenizer(tmp_path)
        library = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        for _ in range(20):
            text = random_text(rng, contents * 3)
            pieces, ids = pieces_and_ids(tokenizer, text, rng.choice([1, 5]), rng.choice([0, 5]))
            assert ids == library.encode(text).ids, (pieces, library.get_added_tokens_decoder())
            made += len(pieces) - 1
    assert made > 20 * count


@pytest.mark.parametrize("name", ["granite", "smollm"])
@pytest.mark.hub
def test_a_real_tokenizer_is_cut_at_its_marks_and_words(request, name):
    folder = request.getfixturevalue(name)
    tokenizer = Tokenizer(folder)
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    marks = [token.content for token in library.get_added_tokens_decoder().values()]
    pieces, _ = pieces_and_ids(tokenizer, f"one two.{marks[0]}three")
    assert pieces == ["one", " two.", f"{marks[0]}three"]
    rng = random.Random(0)
    for text in (random_text(rng, marks[:4]) for _ in range(300)):
        assert pieces_and_ids(tokenizer, text)[1] == library.encode(text).ids


def test_the_word_patterns_are_those_of_the_published_tokenizers():
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN3
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

    assert {QWEN3, QWEN3_5} <= cuts._WORD_PATTERNS


@pytest.mark.parametrize(
    ("form", "around"),
    [("$A", ([], [])), ("<s> $A", ([7], [])), ("<s> $A <s> <s>", ([7], [7, 7])), ("$A $A", None)],
)
def test_the_special_tokens_around_a_text_are_found(model, tmp_path, form, around):
    backend = tokenizers.Tokenizer.from_str(model)
    backend.post_processor = processors.TemplateProcessing(form, special_tokens=[("<s>", 7)])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).around_text == around
