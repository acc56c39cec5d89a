import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from redline.spec.errors import CheckpointError
from redline.text.detokenizer import Detokenizer
from redline.text.tokenizer import Tokenizer

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
CORPUS = ["naïve café, 日本語のテキスト 🙂🙃 and plain words\n\t кириллица"] * 4


def saved(backend, folder):
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder), backend


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """Its merges cut through characters, as those of real vocabularies do."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens(["<|end|>"])
    backend.add_tokens(["<think>", "<日 本>"])
    return saved(backend, tmp_path_factory.mktemp("byte_level"))


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    """Laid out like Llama 2's."""
    names = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "é"]
    vocab = {name: id_ for id_, name in enumerate(names)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    backend.add_special_tokens(["<s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(4)
    return saved(backend, tmp_path_factory.mktemp("sentence_piece"))


def pieces(tokenizer, ids, skip=True):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip)
    return [*map(detokenizer.add, ids), detokenizer.finish()]


@seeded
@given(ids=st.lists(st.integers(0, 310), max_size=30), skip=st.booleans())
def test_any_tokens_join_into_the_librarys_whole_decode(byte_level, ids, skip):
    tokenizer, backend = byte_level
    assert "".join(pieces(tokenizer, ids, skip)) == backend.decode(ids, skip_special_tokens=skip)


@seeded
@given(text=st.text(st.sampled_from("".join(CORPUS)) | st.characters(codec="utf-8")))
def test_valid_text_comes_back_without_half_characters(byte_level, text):
    tokenizer, _ = byte_level
    assert "".join(pieces(tokenizer, tokenizer.encode(text))) == text


@seeded
@given(text=st.text("ab é\n🙂日", min_size=1))
def test_sentence_piece_output_keeps_the_space_that_joins_it_to_the_prompt(sentence_piece, text):
    tokenizer, _ = sentence_piece
    assert "".join(pieces(tokenizer, tokenizer.encode(text))) == " " + text


def test_a_character_is_released_by_its_last_byte(sentence_piece):
    tokenizer, _ = sentence_piece
    assert pieces(tokenizer, [1 + byte for byte in "🙂".encode()]) == ["", "", "", "🙂", ""]


def test_bos_is_added_only_on_request_and_nothing_is_truncated(sentence_piece):
    tokenizer, _ = sentence_piece
    bare = tokenizer.encode("b" * 9, add_special_tokens=False)
    assert len(bare) == 10
    assert tokenizer.encode("b" * 9) == [0, *bare]


def test_named_tokens_may_be_strings_or_objects(byte_level, tmp_path):
    config = {"eos_token": {"content": "<|end|>"}, "bos_token": None, "add_bos_token": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer, backend = saved(byte_level[1], tmp_path)
    assert tokenizer.named_tokens == {"eos_token": "<|end|>"}
    assert tokenizer.eos_id == backend.token_to_id("<|end|>")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [('{"model": ', "cannot be read"), ("version https://git-lfs.github.com/spec/v1\n", "LFS")],
)
def test_a_damaged_tokenizer_is_named(tmp_path, content, complaint):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(CheckpointError, match=f"tokenizer.json .*{complaint}"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("model", ["granite", "smollm"])
@pytest.mark.hub
def test_every_token_of_a_real_vocabulary_decodes_as_in_the_library(request, model):
    tokenizer = Tokenizer(request.getfixturevalue(model))
    ids = list(range(49160))
    assert "".join(pieces(tokenizer, ids)) == tokenizer.decode(ids)
