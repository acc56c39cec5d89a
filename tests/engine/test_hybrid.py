"""Qwen3.5 and speculation, through the whole engine on the CPU."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import redline
from redline.checkpoint.dense import read_as_fp8
from redline.checkpoint.dummy import DummyWeights
from redline.checkpoint.rounding import to_fp8
from redline.engine.launch import prepare
from redline.kernels.cpu import CpuKernels
from redline.kernels.ops.drafts.reference import continuation
from redline.models.decoder import Decoder
from redline.models.load import load_model
from redline.spec.cost.memory import loaded_weight_bytes, state_pages
from redline.worker.cpu.drafters import HeadDrafter
from tests.checkpoint.folders import ENCODINGS, quantize, read_config, read_tensors, rewrite
from tests.engine.test_exactness import CROWD, GREEDY, PROBES, assert_same_bits, generate, request
from tests.models.scoring import PROMPT, assert_close, reference_logprobs

HYBRID, DENSE_HYBRID = "qwen3_5_moe", "qwen3_5"
COMMON = {"device": "cpu", "context_length": 640, "max_total_tokens": 65536}


def cases_of(folder):
    return json.loads((folder / "expected.json").read_text())["cases"]


def answer(engine, case):
    [reply] = generate(
        engine,
        [(case["prompt_ids"], GREEDY | {"max_new_tokens": 12, "ignore_eos": True})],
        score_prompts=False,
    )
    return [list(column) for column in zip(*reply["output_token_logprobs"], strict=True)][:2]


@pytest.mark.parametrize(
    ("family", "layout"), [(HYBRID, "stacked"), (HYBRID, "single"), (DENSE_HYBRID, None)]
)
def test_tokens_and_logprobs_are_transformers(tiny_model, tmp_path, family, layout):
    folder = tiny_model(family)
    if layout == "single":
        tensors = read_tensors(folder)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, _, kind = name.rpartition(".")
            kinds = kind.removesuffix("_proj").split("_")
            for expert, stack in enumerate(tensors.pop(name)):
                for kind, weight in zip(kinds, stack.chunk(len(kinds)), strict=True):
                    tensors[f"{experts}.{expert}.{kind}_proj.weight"] = weight
        folder = rewrite(folder, tmp_path / "single", tensors)
    with redline.Engine(folder, dtype="float32", **COMMON) as engine:
        for case in cases_of(folder):
            logprobs, tokens = answer(engine, case)
            assert tokens == case["output_ids"]
            assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "encoding"), [*((HYBRID, each) for each in ENCODINGS), (DENSE_HYBRID, "fp8")]
)
def test_a_quantized_copy_keeps_its_other_parts_and_stays_close(
    tiny_model, tmp_path, family, encoding
):
    source = tiny_model(family)
    folder = quantize(source, tmp_path / "out", encoding, roles=("experts", "mlp"))
    before, after = read_tensors(source), read_tensors(folder)
    unread = [name for name in before if name.startswith(("mtp.", "model.visual."))]
    assert unread and all(torch.equal(before[name], after[name]) for name in unread)
    case = cases_of(source)[1]
    with redline.Engine(folder, speculative_algorithm="NEXTN", **COMMON) as engine:
        scored = case["prompt_ids"] + case["output_ids"], {"max_new_tokens": 2}
        [reply] = generate(engine, [scored], score_prompts=True)
    logprobs = [entry[0] for entry in reply["input_token_logprobs"][-12:]]
    assert 0 < np.abs(np.subtract(logprobs, case["logprobs"])).mean() < 0.6


@pytest.mark.parametrize(
    ("family", "architecture", "body"),
    [
        (DENSE_HYBRID, "Qwen3_5ForCausalLM", "model."),
        (HYBRID, "Qwen3_5MoeForCausalLM", "model.language_model."),
    ],
)
def test_a_text_only_checkpoint_with_a_flat_config_computes_the_same(
    tiny_model, tmp_path, family, architecture, body
):
    source = tiny_model(family)
    tensors = {
        name.replace("model.language_model.", body): tensor
        for name, tensor in read_tensors(source).items()
        if "visual" not in name
    }
    folder = rewrite(source, tmp_path / "text", tensors)
    config = read_config(source)["text_config"] | {"architectures": [architecture]}
    (folder / "config.json").write_text(json.dumps(config))
    case = cases_of(source)[1]
    with redline.Engine(folder, dtype="float32", speculative_algorithm="NEXTN", **COMMON) as engine:
        assert engine.get_server_info()["speculative_algorithm"] == "NEXTN"
        logprobs, tokens = answer(engine, case)
    assert tokens == case["output_ids"]
    assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"tp_size": 2, "speculative_algorithm": "NEXTN"}])
def test_a_dense_model_with_a_tied_head_is_transformers(tiny_model, tmp_path, settings):
    """The small models of the family tie their head to the embedding."""
    source = tiny_model(DENSE_HYBRID)
    tensors = {name: t for name, t in read_tensors(source).items() if name != "lm_head.weight"}
    folder = rewrite(source, tmp_path / "tied", tensors, tie_word_embeddings=True)
    with redline.Engine(folder, dtype="float32", **settings, **COMMON) as engine:
        [reply] = generate(engine, [(PROMPT, {"max_new_tokens": 3})], score_prompts=True)
    ours = torch.tensor([entry[0] for entry in reply["input_token_logprobs"][1:]])
    assert_close(ours, reference_logprobs(folder)[range(len(PROMPT) - 1), PROMPT[1:]])


@pytest.mark.parametrize("family", [HYBRID, DENSE_HYBRID])
def test_the_mtp_heads_drafts_are_the_references(tiny_model, monkeypatch, full_depth, family):
    seen, propose = {}, HeadDrafter.propose

    def record(self, rows, positions, counts, passes):
        drafts = propose(self, rows, positions, counts, passes)
        if counts.any():
            seen[int(positions[0])] = int(drafts[0, 0])
        return drafts

    monkeypatch.setattr(HeadDrafter, "propose", record)
    folder = tiny_model(family)
    settings = {"speculative_algorithm": "EAGLE", "disable_overlap_schedule": True}
    with redline.Engine(
        folder, dtype="float32", chunked_prefill_size=64, **settings, **COMMON
    ) as engine:
        for case in cases_of(folder):
            seen.clear()
            assert answer(engine, case)[1] == case["output_ids"]
            start = len(case["prompt_ids"])
            assert len(seen) >= 8
            assert seen == {position: case["mtp_ids"][position - start] for position in seen}


@pytest.mark.parametrize("load_format", ["safetensors", "dummy"])
def test_drafts_take_their_logits_from_a_rounded_copy_that_the_plan_counts(tiny_model, load_format):
    launch = prepare({"model": tiny_model(HYBRID), "load_format": load_format, **COMMON})
    shapes = launch.shape, replace(launch.shape, rounds_draft_head=False)
    options = {"context": 64, "dummy": load_format == "dummy"}
    rounded, plain = (load_model(launch.folder, s, CpuKernels(), **options) for s in shapes)
    hidden = torch.randn(32, launch.shape.hidden, generator=torch.Generator().manual_seed(0))
    count = torch.tensor([32], dtype=torch.int32)
    exact = plain.logits(hidden, count)
    assert torch.equal(rounded.logits(hidden, count), exact)
    assert 0 < (rounded.logits(hidden, count, drafted=True) - exact).std() < 0.04 * exact.std()
    planned = loaded_weight_bytes(shapes[0], 0) - loaded_weight_bytes(shapes[1], 0)
    assert rounded.weight_bytes - plain.weight_bytes == pytest.approx(planned, rel=0.2)


@pytest.mark.parametrize("experts", [range(8), range(2, 4)])
def test_each_of_the_heads_experts_is_rounded_as_it_would_be_alone(tiny_model, experts):
    shape = prepare({"model": tiny_model(HYBRID), **COMMON}).shape
    spec = shape.draft_weights()["layers"]["0"]["mlp"]["down"].matrices[0]
    source = DummyWeights(shape, torch.device("cpu"), 0)
    held = read_as_fp8(source.matrix, spec.sharded(experts=experts)).dequantize()
    alone = [to_fp8(each).dequantize() for each in source.matrix(spec).values[list(experts)]]
    assert spec.rounded and torch.equal(held, torch.cat(alone))
    assert not shape.layer_weights(shape.layers[-1])["mlp"]["down"].matrices[0].rounded


def test_a_deeper_draft_continues_from_the_heads_own_output(tiny_model, monkeypatch, full_depth):
    """The first draft of a step is checked above; here the head's inputs are, for the others."""
    calls, draft = [], Decoder.draft

    def record(self, hidden, batch, caches):
        out = draft(self, hidden, batch, caches)
        guess = int(self.logits(out, batch.count, drafted=True).argmax())
        calls.append((hidden.clone(), int(batch.positions), int(batch.token_ids), out, guess))
        return out

    monkeypatch.setattr(Decoder, "draft", record)
    folder = tiny_model(HYBRID)
    with redline.Engine(folder, speculative_algorithm="NEXTN", **COMMON) as engine:
        answer(engine, cases_of(folder)[0])
    for (_, before, _, out, guess), (hidden, position, token, _, _) in pairwise(calls[:3]):
        assert torch.equal(hidden, out) and (position, token) == (before + 1, guess)


def test_the_head_drafts_with_the_noise_that_verifies(tiny_model, full_depth):
    """So hot, noise decides nearly every token, and a greedy draft would be right once in 384."""
    with redline.Engine(tiny_model(HYBRID), speculative_algorithm="NEXTN", **COMMON) as engine:
        [reply] = generate(engine, [request(5, 60, {"temperature": 50}, 0)], score_prompts=False)
    assert reply["spec_accept_rate"] > 0.7


@pytest.fixture(scope="module")
def plain(tiny_model):
    """By family: the probes' replies, one at a time and with no feature on."""
    replies = {}

    def of(family):
        if family not in replies:
            off = {"disable_radix_cache": True, "disable_overlap_schedule": True}
            with redline.Engine(
                tiny_model(family),
                max_running_requests=1,
                **off,
                speculative_algorithm="NONE",
                **COMMON,
            ) as engine:
                replies[family] = generate(engine, PROBES, score_prompts=True)
        return replies[family]

    return of


def script_drafts(monkeypatch, replies):
    """Drafts from the known answers, of which one token in four is made wrong."""
    rng = random.Random(0)
    texts = [
        prompt + [entry[1] for entry in reply["output_token_logprobs"]]
        for (prompt, _), reply in zip(PROBES, replies, strict=True)
    ]

    def scripted(tokens, most, head_drafts):
        known = next((t for t in texts if t[: len(tokens)] == tokens.tolist()), [])
        drafts = known[len(tokens) :][: rng.choice([most, most, most // 2])]
        drafts = drafts if len(drafts) > head_drafts else []
        return np.array(
            [t if rng.random() < 0.75 else rng.randrange(256) for t in drafts], np.int32
        )

    monkeypatch.setattr("redline.worker.cpu.drafters.continuation", scripted)


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [
        (HYBRID, "NONE"),
        (HYBRID, "NGRAM"),
        (HYBRID, "NEXTN"),
        pytest.param(DENSE_HYBRID, "NEXTN", marks=pytest.mark.slow),
        ("granitemoe", "NGRAM"),
    ],
)
def test_crowds_hits_preemption_and_drafts_change_no_bit(
    tiny_model, plain, monkeypatch, full_depth, family, algorithm
):
    alone, folder = plain(family), tiny_model(family)
    script_drafts(monkeypatch, alone)
    settings = COMMON | {"speculative_algorithm": algorithm, "speculative_num_steps": 4}
    with redline.Engine(folder, max_running_requests=40, **settings) as engine:
        abandoned = engine.generate(
            input_ids=PROBES[0][0], sampling_params=PROBES[0][1], stream=True
        )
        next(abandoned), next(abandoned)
        abandoned.close()
        replies = generate(engine, [*CROWD[:12], *PROBES, *CROWD[12:24]], score_prompts=True)[
            12:-12
        ]
        assert_same_bits(replies, alone)
        warm = generate(engine, PROBES[-2:], score_prompts=False)
        assert [reply["cached_tokens"] for reply in warm] == [64, 512]
        assert_same_bits(warm, alone[-2:], ["output"])
        state = engine.get_server_info()["internal_states"][0]
    assert ("avg_spec_accept_length" in state) == (algorithm != "NONE")
    if algorithm == "NGRAM":
        for reply in replies[:3]:
            assert 0.2 < reply["spec_accept_rate"] < 0.8
            assert reply["spec_accept_length"] * reply["spec_verify_ct"] == pytest.approx(149)

    launch = prepare({"model_path": str(folder), **settings})
    tight = 64 * (10 + 3 * state_pages(launch.shape, launch.settings.kv_cache_dtype))
    settings |= {"max_total_tokens": tight, "chunked_prefill_size": 64}
    with redline.Engine(folder, **settings) as engine:
        replies = generate(engine, PROBES, score_prompts=True)
    assert sum(reply["num_retractions"] for reply in replies) > 0
    assert_same_bits(replies, alone)


def test_prefixes_that_end_around_a_page_boundary_restore_the_right_state(
    tiny_model, full_depth, device
):
    stem, sampling = request(129, 8, {"temperature": 4}, 9)
    prompts = [[*stem[:n], end, end, end] for n in (127, 128, 129) for end in (300, 301, 302)]
    settings = COMMON | {"device": device, "speculative_algorithm": "NEXTN"}

    def replies(**more):
        with redline.Engine(tiny_model(HYBRID), **more, **settings) as engine:
            return [generate(engine, [(p, sampling)], score_prompts=False)[0] for p in prompts]

    warm = replies(chunked_prefill_size=100)
    assert [reply["cached_tokens"] for reply in warm] == [0, 64, 64, 64, *[128] * 5]
    assert_same_bits(warm, replies(disable_radix_cache=True), ["output"])


def test_a_stop_string_inside_accepted_drafts_ends_the_text_there(
    tiny_model, plain, monkeypatch, full_depth
):
    script_drafts(monkeypatch, plain("granitemoe"))
    prompt, sampling = PROBES[1]

    def replies(**settings):
        with redline.Engine(tiny_model("granitemoe"), **settings, **COMMON) as engine:
            text = engine.generate(input_ids=prompt, sampling_params=sampling)["text"]
            for start in range(20, 32):
                stopping = sampling | {"stop": [text[start : start + 3]]}
                reply = engine.generate(input_ids=prompt, sampling_params=stopping)
                meta = reply["meta_info"]
                yield reply["text"], reply["output_ids"], meta["completion_tokens"]

    assert list(replies(speculative_algorithm="NGRAM")) == list(
        replies(speculative_algorithm="NONE")
    )


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3, 1], []),
        ([1, 2, 3, 4, 1, 2], [3]),
        ([0, 1, 2, 3, 4, 5, 9, 1, 2, 7, 0, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 1, 2, 4, 9, 1, 2], [4]),
        ([5, 6] * 5, [5, 6, 5, 6]),
    ],
)
def test_ngram_offers_what_followed_the_latest_longest_repeat(tokens, expected):
    assert continuation(np.array(tokens, np.int32), 4).tolist() == expected


@pytest.mark.parametrize(
    ("repeated", "head_drafts", "expected"), [(7, 2, []), (8, 2, [8, 9, 10, 11]), (8, 4, [])]
)
def test_only_a_long_repeat_that_gives_more_replaces_the_heads_drafts(
    repeated, head_drafts, expected
):
    tokens = np.array([*range(20), *range(repeated)], np.int32)
    assert continuation(tokens, 4, head_drafts).tolist() == expected
