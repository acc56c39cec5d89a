import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from redline.kernels.ops.attention import work
from redline.models.load import load_model
from redline.spec.buckets import buckets
from redline.spec.errors import EngineError
from redline.spec.model_config import read_shape
from redline.spec.phases import Phases
from redline.spec.sampling import Sampling
from redline.spec.step import FEEDBACK, SAMPLE, Admission, SpanKind, Step
from redline.worker.config import WorkerConfig
from redline.worker.gpu.input_buffer import BatchKind
from tests.kernels.gpu_kernels import REAL, open_kernels
from tests.worker.gpu.nan_cache import NanCacheWorker

DECODE, REPLAY, PREFILL = SpanKind
BF16_LOGPROB_ERROR = 0.15


def open_steps(name, folder, pytestconfig):
    kernels, shape = open_kernels(name, pytestconfig), read_shape(folder)
    graphs = kernels.device.type == "cuda"
    config = WorkerConfig(
        folder=folder,
        shape=shape,
        device=str(kernels.device),
        cache_dtype="bfloat16",
        rows=3,
        pages=5,
        context=128,
        step_tokens=70,
        graph_rows=3 if graphs else 0,
        prefill_graphs=graphs,
    )
    model = load_model(folder, shape, kernels, context=config.context)
    return NanCacheWorker(config, model, Phases()), kernels


def step(spans, reads, pages=(), admissions=()):
    """A span is (row, start, kind, tokens); a read is (token index, target)."""

    def ints(values):
        return np.array(values, np.int32)

    rows, starts, kinds, tokens = zip(*spans, strict=True)
    return Step(
        *map(ints, (rows, starts, [len(each) for each in tokens], kinds, np.concatenate(tokens))),
        *ints(reads).reshape(-1, 2).T,
        ints(pages).reshape(-1, 3),
        tuple(admissions),
    )


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("emulated", "qwen3_moe"),
        *(
            pytest.param(*card.values, family, marks=card.marks)
            for card in REAL
            for family in ("llama", "granitemoe", "qwen3_moe")
        ),
    ],
)
def test_mixed_steps_give_transformers_logprobs(name, family, tiny_model, pytestconfig):
    folder = tiny_model(family)
    short, long, _ = json.loads((folder / "expected.json").read_text())["cases"]
    steps, kernels = open_steps(name, folder, pytestconfig)
    forced = Sampling(temperature=0, logit_bias=((short["output_ids"][0], 100),), top_logprobs=1)
    admissions = Admission(2, 5, forced), Admission(0, 70, Sampling())
    first, second = short["output_ids"], long["output_ids"]
    plan = [
        step([(0, 0, PREFILL, long["prompt_ids"][:64])], [], [(0, 0, 4)], admissions[1:]),
        step([(2, 0, PREFILL, short["prompt_ids"])], [(4, SAMPLE)], [(2, 0, 1)], admissions[:1]),
        step(
            [(2, 5, DECODE, [FEEDBACK]), (0, 64, PREFILL, long["prompt_ids"][64:])],
            [(0, first[1]), (6, second[0])],
            [(0, 1, 2)],
        ),
        step(
            [(2, 6, DECODE, first[1:2]), (0, 70, REPLAY, second[:3])],
            [(0, first[2]), (1, second[1]), (2, second[2]), (3, second[3])],
        ),
    ]
    results = []
    for pair in plan[:2], plan[2:]:
        for each in pair:
            steps.submit(each)
        results += [steps.collect() for _ in pair]

    a, b = short["logprobs"], long["logprobs"]
    logprobs = np.concatenate([result.logprobs for result in results])
    expected = [a[0], a[1], b[0], a[2], *b[1:4]]
    np.testing.assert_allclose(logprobs, expected, atol=BF16_LOGPROB_ERROR)
    assert results[1].tokens.tolist() == first[:1]
    assert results[1].top_logprobs[0, 0] >= logprobs[0]
    assert [result.graphed for result in results] == [kernels.device.type == "cuda"] * 4


@pytest.mark.parametrize("name", ["emulated", *REAL])
def test_the_last_layer_attends_only_near_reads_and_changes_no_bit(name, tiny_model, pytestconfig):
    folder = tiny_model("qwen3_moe")
    prompt = json.loads((folder / "expected.json").read_text())["cases"][1]["prompt_ids"]
    steps, _ = open_steps(name, folder, pytestconfig)

    def run(reads):
        pages, admission = [(0, 0, 1), (0, 1, 2)], Admission(0, 70, Sampling())
        steps.submit(step([(0, 0, PREFILL, prompt)], [(r, 7) for r in reads], pages, [admission]))
        logprobs = steps.collect().logprobs
        size = steps._forwards[BatchKind.PROMPTS].covering(70).size
        lists = steps._layouts[BatchKind.PROMPTS, size].view(steps._buffer).work
        return logprobs, int(lists.last_layer.prefill_count), int(lists.prefill_count)

    some, kept, items = run([69])
    assert kept == 1 < items
    every, kept, items = run(range(70))
    assert kept == items
    assert some.tolist() == every[69:].tolist()


def test_nothing_compiles_once_the_steps_are_ready(tiny_model, pytestconfig):
    _, kernels = open_steps("emulated", tiny_model("llama"), pytestconfig)
    logits = kernels.router._counters.new_zeros(1, 7).float()
    with pytest.raises(EngineError, match="not compiled at start-up"):
        kernels.route(logits, 2, True, logits.new_ones(1).int())


@pytest.mark.parametrize("largest", [1, 2, 3, 64, 65, 8448])
def test_buckets_cover_every_size_with_little_padding(largest):
    sizes = buckets(largest)
    assert sizes == sorted(set(sizes)) and sizes[-1] == largest
    assert all(min(b for b in sizes if b >= n) < 2 * n for n in range(1, largest + 1))


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("name", ["emulated", *REAL[:1]])
def test_requests_that_share_pages_decode_as_they_do_alone(
    name, drafts, tiny_model, pytestconfig, monkeypatch
):
    for setting, value in ("_SHARED_PAGES", 4), ("_SHARED_KEYS", 1), ("_PROBES", np.array([3])):
        monkeypatch.setattr(work, setting, value)
    grouped, with_prefixes = [], work._with_prefixes
    monkeypatch.setattr(work, "_with_prefixes", lambda *a: grouped.append(1) or with_prefixes(*a))
    folder, kernels = tiny_model("qwen3_moe"), open_kernels(name, pytestconfig)
    shape = replace(read_shape(folder), drafts=drafts)
    config = WorkerConfig(
        folder=folder,
        shape=shape,
        device=str(kernels.device),
        cache_dtype="bfloat16",
        rows=2,
        pages=6,
        context=320,
        step_tokens=16,
        graph_rows=2 * (kernels.device.type == "cuda"),
    )
    worker = NanCacheWorker(config, load_model(folder, shape, kernels, context=320), Phases())
    worker.page_pools[0].view(torch.bfloat16).normal_()
    sampling = Sampling(temperature=0, logit_bias=((7, 6),))

    def run(rows):
        """Unless every draft is accepted, the second step is planned past its true position."""
        for row in rows:
            pages = [(row, index, index + row * (index == 4)) for index in range(5)]
            prompt = (row, 256, PREFILL, [7] * (5 + row))
            worker.submit(
                step([prompt], [(4 + row, SAMPLE)], pages, [Admission(row, 261 + row, sampling)])
            )
            worker.collect()
        results, length = [], 1 + drafts
        for start in 261, 261 + length:
            spans = [(row, start + row, DECODE, [FEEDBACK] * length) for row in rows]
            worker.submit(step(spans, [(i, SAMPLE) for i in range(len(rows) * length)]))
            result = worker.collect()
            results.append(np.where(result.tokens >= 0, result.logprobs, 1).reshape(len(rows), -1))
        return np.hstack(results)

    alone = np.vstack([run([0]), run([1])])
    assert not grouped and np.array_equal(run([0, 1]), alone) and len(grouped) == 2
    assert (alone[:, 0] < 0).all()
