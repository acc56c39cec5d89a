"""DSpark's drafts through the whole engine: on the CPU, on the emulator and on a card."""

import statistics
from collections import defaultdict

import pytest
import torch

import redline
from redline.scheduler.depth import Depths, DraftDepth
from redline.worker import dspark
from tests.engine.test_exactness import GREEDY, SEEDED, assert_same_bits, generate, request
from tests.engine.test_gpu_speculation import FEW, HOT, gpu  # noqa: F401
from tests.models.dspark_reference import BLOCK, Reference, with_dspark

CPU = {"device": "cpu", "context_length": 320, "max_total_tokens": 2**15}
ON = {"speculative_algorithm": "NEXTN", "speculative_num_steps": BLOCK}
OFF = {"speculative_algorithm": "NONE"}
# One request runs to the end of the context, which its last blocks would pass.
REQUESTS = [
    request(3, 30, HOT | FEW, 1),
    request(130, 20, SEEDED | FEW, 2),
    request(305, 15, HOT, 3),
]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    return with_dspark(tiny_model("deepseek_v4"), tmp_path_factory.mktemp("dspark") / "m")


@pytest.fixture(scope="module")
def reference(tiny_model, folder):
    return Reference(tiny_model("deepseek_v4"), folder, folder.with_name("drafter"))


@pytest.fixture(autouse=True)
def whole_blocks(monkeypatch):
    monkeypatch.setattr(DraftDepth, "choose", lambda self, _: Depths(*[self._most] * 3))


def errors_of_drafts(folder, reference, monkeypatch, requests, settings):
    """Each draft's largest error in the logprobs of the whole vocabulary."""
    blocks, sample = defaultdict(list), dspark.BlockDrafts.sample
    starts, logits_of = [], dspark.BlockDrafts.logits

    def start(self, ids, reads):
        starts.append(int(reads.positions[0]))
        return logits_of(self, ids, reads)

    def record(self, logits, previous, reads, out):
        if len(previous):
            corrected = self._model.with_bigrams(logits, previous, reads.count)[0]
            blocks[starts[-1]].append((int(previous[0]), corrected.log_softmax(0).cpu()))
        sample(self, logits, previous, reads, out)

    errors, alone = [], {"disable_overlap_schedule": True, "disable_cuda_graph": True}
    with redline.Engine(folder, **ON, **alone, **settings) as engine:
        monkeypatch.setattr(dspark.BlockDrafts, "logits", start)
        monkeypatch.setattr(dspark.BlockDrafts, "sample", record)
        for prompt, sampling in requests:
            blocks.clear()
            [reply] = generate(engine, [(prompt, sampling)], score_prompts=False)
            ids = prompt + [token for _, token, _ in reply["output_token_logprobs"]]
            context = reference.context(ids)
            assert max(map(len, blocks.values())) == BLOCK
            for position, drafts in blocks.items():
                previous, logprobs = zip(*drafts, strict=True)
                assert previous[0] == ids[position]
                expected = reference.logprobs(context[:, :position], list(previous))
                errors += (torch.stack(logprobs) - expected).abs().amax(1).tolist()
    return errors


def test_every_draft_has_the_references_logprobs(folder, reference, monkeypatch):
    """The window fills while one request decodes, and the last finds its prefix in the cache."""
    long = request(200, 10, HOT | FEW, 3)
    requests = [request(1, 10, GREEDY, 1), request(122, 14, HOT | FEW, 2), long, long]
    settings = CPU | {"dtype": "float32", "chunked_prefill_size": 64}
    errors = errors_of_drafts(folder, reference, monkeypatch, requests, settings)
    assert len(errors) > 60 and max(errors) < 1e-3


@pytest.mark.parametrize("length", [2, 126])
def test_a_gpus_drafts_are_the_references(gpu, folder, reference, monkeypatch, length):  # noqa: F811
    """bf16 picks another expert than fp32 at a few positions, so this takes medians.

    One such pick in a prompt can double its drafts' errors, while a fault shows in every prompt.
    """
    requests = [request(length, 8, GREEDY, seed) for seed in (1, 2, 3)]
    errors = errors_of_drafts(folder, reference, monkeypatch, requests, gpu)
    by_prompt = torch.tensor(errors).tensor_split(len(requests))
    assert min(statistics.median(each.tolist()) for each in by_prompt) < 0.3, errors


def replies(folder, requests, **settings):
    with redline.Engine(folder, **settings) as engine:
        return generate(engine, requests, score_prompts=False)


@pytest.mark.parametrize(
    "layout",
    [
        {"kv_cache_dtype": "fp8_e4m3"},
        {"tp_size": 2},
        {"pp_size": 2},
        {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True},
    ],
    ids=lambda layout: "-".join(layout),
)
def test_drafts_change_no_bit(folder, layout, monkeypatch):
    monkeypatch.setattr(dspark, "READ_TILE", BLOCK)  # two requests then take logits one by one
    drafted = replies(folder, REQUESTS, **ON, **CPU, **layout)
    assert_same_bits(drafted, replies(folder, REQUESTS, **OFF, **CPU, **layout), ["output"])
    assert 0 < drafted[0]["spec_accept_rate"] < 1


def test_a_gpus_drafts_change_no_bit(gpu, folder):  # noqa: F811
    requests = [request(length, 8, HOT | FEW, length) for length in (3, 10)]
    drafted = replies(folder, requests, **ON, **gpu)
    assert_same_bits(drafted, replies(folder, requests, **OFF, **gpu), ["output"])
    assert any(reply["spec_accept_rate"] for reply in drafted)
