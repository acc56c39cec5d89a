"""Images through the whole engine: against transformers, and against themselves in every bit."""

import asyncio
from collections import Counter

import pytest

import redline
from redline.engine.frontend.images import loader
from redline.engine.launch import prepare
from redline.models.vision_tower import VisionTower
from redline.scheduler import pixels
from redline.spec.cost.memory import state_pages
from redline.spec.errors import ContextLengthError, RequestError
from tests.checkpoint.folders import read_tensors, rewrite
from tests.engine.test_exactness import CROWD, GREEDY, SEEDED, assert_same_bits
from tests.engine.test_gpu_speculation import FEW
from tests.engine.test_tiers import tiered
from tests.pictures import (
    PLACEHOLDER,
    QWEN4_SEEING,
    SEEING,
    TOKEN,
    data_url,
    expanded,
    file_of,
    picture,
    prompt_of,
    reference_logprobs,
)

COMMON = {"device": "cpu", "context_length": 1024, "max_total_tokens": 65536}
SHORT = GREEDY | {"max_new_tokens": 6, "ignore_eos": True, "logit_bias": {TOKEN: -100}}
ONE = prompt_of(9, picture(100, 76, 1), 7)
# One is scaled down, one up, two touch, and one comes twice.
SEVERAL = prompt_of(
    *(3, picture(333, 141, 2), 70, picture(5, 11, 3), picture(24, 200, 4), 1, picture(5, 11, 3), 4)
)
PROBES = [
    (*ONE, SEEDED | FEW | {"max_new_tokens": 70, "ignore_eos": True, "sampling_seed": 1}),
    (*SEVERAL, SHORT | FEW),
    (*prompt_of(9, picture(100, 76, 5), 7), SHORT | FEW | {"max_new_tokens": 70}),
    (ONE[0][:11], ONE[1], SHORT | FEW),  # it ends within the image's own tokens
]


def generate(engine, requests, *, score_prompts=False):
    """A request is its ids, its images and its sampling parameters."""
    ids, images, parameters = map(list, zip(*requests, strict=True))
    replies = engine.generate(
        input_ids=ids,
        image_data=images,
        sampling_params=parameters,
        return_logprob=True,
        logprob_start_len=0 if score_prompts else -1,
        top_logprobs_num=3,
    )
    return [reply["meta_info"] for reply in replies]


def one_by_one(engine, requests, **options):
    return [generate(engine, [each], **options)[0] for each in requests]


def crowd(count):
    return [(ids, None, parameters) for ids, parameters in CROWD[:count]]


def assert_transformers(folder, prompt, reply, tolerance=1e-3):
    """Returns the generated tokens."""
    entries = reply["input_token_logprobs"][1:] + reply["output_token_logprobs"]
    tokens = [token for _, token, _ in reply["output_token_logprobs"]]
    expected = reference_logprobs(folder, *prompt, tokens)
    assert reply["prompt_tokens"] == len(expanded(folder, *prompt))
    assert [each[0] for each in entries] == pytest.approx(expected[-len(entries) :], abs=tolerance)
    return tokens


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model(SEEING)


@pytest.fixture(scope="module")
def shared_engine(folder):
    with redline.Engine(folder, dtype="float32", **COMMON) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    assert shared_engine.flush_cache()
    return shared_engine


@pytest.fixture
def work(monkeypatch):
    """Counts the images that are decoded, and those that are encoded."""
    counts = Counter()

    def count(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: counts.update([label]) or original(*given))

    count(loader, "decode", "decoded")
    count(VisionTower, "__call__", "encoded")
    return counts


@pytest.mark.parametrize("prompt", [ONE, SEVERAL], ids=["one", "several"])
def test_logprobs_are_transformers(folder, engine, prompt):
    [reply] = generate(engine, [(*prompt, SHORT)], score_prompts=True)
    assert_transformers(folder, prompt, reply)


@pytest.mark.slow
@pytest.mark.usefixtures("full_depth")
@pytest.mark.parametrize("family", [QWEN4_SEEING, "qwen3_5_dense_vision"])
def test_the_other_families_see_as_transformers_does_and_exactly(tiny_model, family):
    folder = tiny_model(family)
    with redline.Engine(folder, dtype="float32", **COMMON) as engine:
        for prompt in ONE, SEVERAL:
            [reply] = generate(engine, [(*prompt, SHORT)], score_prompts=True)
            assert_transformers(folder, prompt, reply)
        alone = one_by_one(engine, PROBES, score_prompts=True)
    settings = {"speculative_algorithm": "NEXTN", "chunked_prefill_size": 64}
    with redline.Engine(folder, dtype="float32", **settings, **COMMON) as engine:
        assert_same_bits(generate(engine, [*crowd(5), *PROBES], score_prompts=True)[5:], alone)
        assert_same_bits(generate(engine, PROBES), alone, ["output"])


def test_the_next_turn_is_transformers_and_touches_no_earlier_image(folder, engine, work):
    (ids, images), (more, newer) = ONE, prompt_of(20, picture(60, 90, 7), 5)
    ids = ids[:-2]  # so that the last page boundary lies within the image
    [first] = generate(engine, [(ids, images, SHORT)])
    ids = ids + assert_transformers(folder, (ids, images), first) + more[:20]
    [second] = generate(engine, [(ids, images, SHORT)])
    assert_transformers(folder, (ids, images), second)
    assert 10 < second["cached_tokens"] < first["prompt_tokens"] - 6
    assert work == {"decoded": 1, "encoded": 1}
    [third] = generate(engine, [(ids + more[20:], images + newer, SHORT)])
    assert_transformers(folder, (ids + more[20:], images + newer), third)
    assert third["cached_tokens"] >= second["cached_tokens"]
    assert work == {"decoded": 2, "encoded": 2}


def test_two_images_of_one_size_share_no_page(engine):
    ids, _ = prompt_of(2, picture(8, 8), 150)
    shapes = [(96, 64, 1), (96, 64, 2), (64, 96, 1), (96, 64, 1)]
    replies = one_by_one(engine, [(ids, [picture(*each)], SHORT) for each in shapes])
    assert [reply["cached_tokens"] for reply in replies] == [0, 0, 0, 192]
    assert replies[0]["output_token_logprobs"] != replies[1]["output_token_logprobs"]
    assert_same_bits(replies[3:], replies[:1], ["output"])


def test_an_image_is_shared_only_within_a_salt(engine, work):
    ids, images = ONE
    for salt in "a", "b", "a":
        engine.generate(input_ids=ids, image_data=images, sampling_params=SHORT, cache_salt=salt)
    assert work == {"decoded": 2, "encoded": 2}


@pytest.mark.slow
def test_a_prompt_may_be_text_or_have_all_its_image_tokens(folder, engine):
    image = picture(40, 30)
    ids = prompt_of(image)[0]
    replies = [
        engine.generate(PLACEHOLDER, SHORT, image_data=image),
        engine.generate(PLACEHOLDER, SHORT, image_data={"url": data_url(image)}),
        engine.generate(None, SHORT, expanded(folder, ids, [image]), image_data=[file_of(image)]),
        *engine.generate([PLACEHOLDER] * 2, SHORT | {"n": 2}, image_data=data_url(image)),
        asyncio.run(engine.async_generate(PLACEHOLDER, SHORT, image_data=image)),
    ]
    assert len({(*each["output_ids"], each["meta_info"]["prompt_tokens"]) for each in replies}) == 1
    with pytest.raises(RequestError, match=r"image token \(261\) 2 times, for 1 images"):
        engine.generate(PLACEHOLDER * 2, SHORT, image_data=image)
    with pytest.raises(RequestError, match=r"^image_data: has 1 entries for 2 prompts"):
        engine.generate([PLACEHOLDER] * 2, SHORT, image_data=[image])


def test_a_chat_takes_pillows_images(engine):
    image = picture(40, 30)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
    reply = engine.chat([{"role": "user", "content": parts}], SHORT, return_token_ids=True)
    text = f"<|im_start|>user\n{PLACEHOLDER}What?<|im_end|>\n<|im_start|>assistant\n"
    expected = engine.generate(text, SHORT, image_data=image)
    assert reply["choices"][0]["token_ids"] == expected["output_ids"]
    assert reply["usage"]["prompt_tokens"] == expected["meta_info"]["prompt_tokens"]


def test_images_that_overflow_the_context_are_not_decoded(engine, work):
    ids, images = prompt_of(*(picture(160, 160, seed) for seed in range(3)))
    with pytest.raises(ContextLengthError, match="1206 tokens > 1024"):
        generate(engine, [(ids, images, SHORT)])
    assert not work


@pytest.mark.slow
def test_text_gets_the_same_bits_without_the_tower(folder, engine):
    generate(engine, PROBES[1:2])  # the next requests take a row that had images
    with redline.Engine(folder, dtype="float32", language_only=True, **COMMON) as blind:
        assert_same_bits(generate(engine, crowd(3)), generate(blind, crowd(3)))
        with pytest.raises(RequestError, match="because --language-only is set"):
            generate(blind, PROBES[:1])


@pytest.mark.slow
@pytest.mark.usefixtures("full_depth")
@pytest.mark.parametrize("algorithm", ["NONE", "NEXTN", "NGRAM"])
def test_crowds_chunks_drafts_and_preemption_change_no_bit(folder, device, algorithm, monkeypatch):
    common = COMMON | {"device": device}
    plain = {"disable_radix_cache": True, "chunked_prefill_size": 1024, "disable_cuda_graph": True}
    with redline.Engine(folder, speculative_algorithm="NONE", **plain, **common) as engine:
        alone = one_by_one(engine, PROBES, score_prompts=True)
    common |= {"speculative_algorithm": algorithm, "chunked_prefill_size": 64}
    with redline.Engine(folder, **common) as engine:
        crowded = generate(engine, [*crowd(9), *PROBES, *PROBES], score_prompts=True)[9:]
        assert_same_bits(crowded, alone * 2)
        assert_same_bits(generate(engine, PROBES), alone, ["output"])
    assert algorithm == "NONE" or any(each.get("spec_accept_rate") for each in crowded)

    # The core may keep only one image's pixels, and a preempted request's features are forgotten.
    monkeypatch.setattr(pixels, "_MOST_BYTES", 0)
    growing = [(*prompt_of(9, picture(80, 40, n), 1), PROBES[0][2]) for n in range(3)]
    growing = [(ids, images, each | {"max_new_tokens": 190}) for ids, images, each in growing]
    with redline.Engine(folder, **common) as engine:
        expected = generate(engine, growing, score_prompts=True)
    state = state_pages(prepare({"model": folder, **common}).shape, "bf16")
    common |= {"context_length": 256, "max_total_tokens": 64 * (8 + 3 * state)}
    with redline.Engine(folder, **common) as engine:
        replies = generate(engine, growing, score_prompts=True)
    assert sum(reply["num_retractions"] for reply in replies)
    assert_same_bits(replies, expected)


@pytest.mark.slow
def test_every_tier_tells_images_apart(folder, device, tmp_path, work):
    ids, _ = prompt_of(5, picture(8, 8), 80)
    requests = [(ids, [picture(160, 128, seed)], SHORT) for seed in range(6)]
    settings = tiered(folder, tmp_path, device=device)
    with redline.Engine(folder, **settings) as engine:
        cold = one_by_one(engine, requests[:5])
        work.clear()
        from_host = one_by_one(engine, requests[:5])
    assert not work
    with redline.Engine(folder, **settings) as engine:
        work.clear()
        *from_disk, other = one_by_one(engine, requests)
    assert work["encoded"] == 1
    assert [reply["cached_tokens"] for reply in (*cold, other)] == [0] * 6
    for tier, replies in ("host", from_host), ("storage", from_disk):
        assert [reply["cached_tokens"] for reply in replies] == [384] * 5
        assert sum(reply["cached_tokens_details"][tier] for reply in replies)
        assert_same_bits(replies, cold, ["output"])


@pytest.mark.slow
def test_a_reasoning_budget_and_a_grammar_keep_the_images(folder, engine):
    ids, images = ONE
    [reply] = generate(engine, [(ids, images, SHORT | {"regex": "[a-z]{9}"})])
    assert_transformers(folder, ONE, reply)
    budget = SHORT | {"max_new_tokens": 16, "thinking_token_budget": 2}
    ids = ids + [byte - 33 for byte in b"<think>"]
    [reply] = generate(engine, [(ids, images, budget)])
    tokens = assert_transformers(folder, (ids, images), reply)
    assert tokens[2:10] == [byte - 33 for byte in b"</think>"]


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["missing", "quantized"])
def test_a_checkpoint_without_a_sound_tower_still_serves_text(folder, tmp_path, damage):
    tensors = read_tensors(folder)
    name = "model.visual.blocks.0.attn.qkv.weight"
    tensors[name] = tensors[name].byte()
    kept = {k: t for k, t in tensors.items() if damage != "missing" or "visual" not in k}
    with redline.Engine(rewrite(folder, tmp_path / "copy", kept), **COMMON) as engine:
        assert generate(engine, crowd(1))[0]["completion_tokens"]
        with pytest.raises(RequestError, match=r"lacks its weights|qkv\.weight is missing, quant"):
            generate(engine, PROBES[:1])


@pytest.mark.slow
def test_random_weights_have_a_tower_too(folder):
    with redline.Engine(folder, load_format="dummy", **COMMON) as engine:
        first, second = generate(engine, [(*ONE, SHORT), (ONE[0], [picture(100, 76, 9)], SHORT)])
    assert first["output_token_logprobs"] != second["output_token_logprobs"]
