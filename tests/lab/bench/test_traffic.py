import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from redline.lab.bench.traffic import generate_traffic, generate_warmup
from redline.lab.client.handshake import Handshake
from redline.lab.client.request_format import RequestFormat
from redline.lab.client.vocabulary import Vocabulary
from redline.lab.client.workload import Workload
from redline.spec.errors import SettingError

PLAIN = Handshake("sglang", RequestFormat(base_url="", api="generate"), ids=False)
CHAT = Handshake("vllm-chat", RequestFormat(base_url="", api="chat"), ids=False)
SMALL = Workload(num_prompts=200, random_input_len=40, random_output_len=20)


def generate(workload, salt=1, handshake=PLAIN, vocabulary=None, context=None):
    return generate_traffic(workload, handshake, vocabulary or Vocabulary(), salt, context)


def prompts(traffic):
    return [each.turns[0].prompt for each in traffic.conversations]


def shapes(traffic):
    turns = [(each.arrival, each.turns[0]) for each in traffic.conversations]
    return [(len(turn.prompt.split()), turn.max_tokens, arrival) for arrival, turn in turns]


def write_tokenizer(folder, words):
    """Byte-level, with a token for each of these words."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([f" {word}" for word in words], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@pytest.fixture
def from_file(tmp_path):
    turns = [{"from": who, "value": "word " * 8} for who in ("human", "gpt")]
    rows = [[{"from": "human", "value": f"Question {n}"}, turns[1], *turns] for n in range(5)]
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([{"conversations": row} for row in rows]))
    return Workload(dataset_name="sharegpt", dataset_path=str(path), num_prompts=5)


def test_lengths_are_fixed_unless_a_ratio_is_given():
    assert set(shapes(generate(SMALL))) == {(40, 20, 0)}
    lengths = np.array(shapes(generate(replace(SMALL, random_range_ratio=0.5))))
    assert (lengths.min(axis=0).tolist(), lengths.max(axis=0).tolist()) == (
        [20, 10, 0],
        [40, 20, 0],
    )


def test_the_length_includes_what_the_server_adds():
    assert {
        length
        for length, *_ in shapes(generate(SMALL, handshake=PLAIN._replace(overhead=4, scale=2)))
    } == {18}


@pytest.mark.parametrize("seed", range(5))
def test_a_salt_changes_the_words_and_nothing_else(seed):
    workload = replace(SMALL, seed=seed, random_range_ratio=0.3, request_rate=50)
    first, other = generate(workload, 1), generate(workload, 2)
    assert first == generate(workload, 1)
    assert shapes(first) == shapes(other) != shapes(generate(replace(workload, seed=99)))
    warmup = [
        each.turns[0].prompt for each in generate_warmup(workload, PLAIN, Vocabulary(), 1, None)
    ]
    starts = [prompt[:20] for prompt in (*prompts(first), *prompts(other), *warmup)]
    assert len(set(starts)) == 200 + 200 + 32


def test_arrivals_are_poisson():
    workload = replace(SMALL, num_prompts=4000, random_input_len=1, request_rate=50)
    gaps = np.diff([each.arrival for each in generate(workload).conversations])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.06)


def test_groups_share_their_prefix_and_its_tokens_are_expected_in_the_cache():
    sizes = {"gsp_system_prompt_len": 100, "gsp_question_len": 10, "gsp_prompts_per_group": 4}
    traffic = generate(Workload(dataset_name="generated-shared-prefix", gsp_num_groups=3, **sizes))
    assert list(Counter(prompt[:500] for prompt in prompts(traffic)).values()) == [4, 4, 4]
    assert traffic.shared_tokens == pytest.approx(3 * 3 * 100, abs=12)


@pytest.mark.parametrize("known", [0, 400])
def test_with_a_tokenizer_a_text_has_exactly_its_length(tmp_path, known):
    rng = random.Random(0)
    tokenizer = write_tokenizer(
        tmp_path, ["".join(rng.choices("abcdefgh", k=5)) for _ in range(known)]
    )
    vocabulary = Vocabulary(tmp_path)
    for length in range(1, 60):
        assert len(tokenizer.encode(vocabulary.text(rng, length)).ids) == length


def test_a_file_gives_prompts_and_the_lengths_of_its_replies(from_file):
    traffic = generate(from_file, salt=0)
    assert sorted(prompts(traffic)) == [f"Question {n}" for n in range(5)]
    assert {each.turns[0].max_tokens for each in traffic.conversations} == {10}
    replayed = generate(replace(from_file, num_turns=3, sharegpt_output_len=4), handshake=CHAT)
    assert [turn.max_tokens for turn in replayed.conversations[0].turns] == [4, 4]


def test_each_lap_of_a_file_and_each_run_has_its_own_tag(from_file):
    workload = replace(from_file, num_prompts=10)
    tags = [
        prompt.split(": ")[0] for salt in (1, 2) for prompt in prompts(generate(workload, salt))
    ]
    assert list(Counter(tags).values()) == [5] * 4


def test_rows_beyond_the_context_are_left_out_and_counted(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"prompt": "a", "max_tokens": 9}\n{"prompt": "b", "max_tokens": 900}\n')
    workload = Workload(dataset_name="custom", dataset_path=str(path), num_prompts=3)
    traffic = generate(workload, salt=0, context=100)
    assert prompts(traffic) == ["a"] * 3
    assert traffic.skipped == [f"{path}: rows of over 100 tokens were left out (1)"]
    with pytest.raises(SettingError, match=r"no row of .* fits in 5 tokens"):
        generate(workload, context=5)


def test_a_chat_template_is_applied_only_with_a_tokenizer(from_file, tmp_path):
    workload = replace(from_file, apply_chat_template=True, prompt_suffix="!")
    with pytest.raises(SettingError, match="needs a --tokenizer"):
        generate(workload)
    write_tokenizer(tmp_path, [])
    (tmp_path / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    assert "<Question 0!>" in prompts(generate(workload, 0, vocabulary=Vocabulary(tmp_path)))


@pytest.mark.parametrize(("kind", "share"), [("distinct", 0.5), ("uniform", 0.5), ("skewed", 0.8)])
def test_adapters_get_their_share(kind, share):
    workload = replace(
        SMALL, lora_name=("a", "b"), lora_request_distribution=kind, lora_zipf_alpha=4
    )
    names = [each.fields["lora_path"] for each in generate(workload).conversations]
    assert names.count("a") / 200 == pytest.approx(share, abs=0.08)
