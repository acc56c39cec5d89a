"""A rank's share of a checkpoint: the right values, in their format, and nothing else read."""

import random
from pathlib import Path

import pytest
import torch

import redline
from redline.checkpoint.shards import list_tensors
from redline.checkpoint.slicing import take_shard
from redline.checkpoint.stored import StoredWeights
from redline.checkpoint.weight_index import WeightIndex
from redline.models.load import load_model
from redline.parallel.ranks import Ranks
from redline.spec.layers.weights import MatrixSpec
from redline.spec.model_config import read_shape
from redline.spec.parallel import ParallelConfig, ranks_of
from tests.checkpoint.folders import ENCODINGS, quantize
from tests.checkpoint.libraries import READ_ONLY
from tests.engine.test_exactness import generate
from tests.models.scoring import PROMPT, assert_close, cpu_kernels
from tests.models.test_dense_format import prompt_logprobs
from tests.models.test_sparse import stored_as
from tests.parallel.test_layouts import DEEPSEEK, FAMILIES, GLM, GLM_FLASH, HYBRID, QWEN


@pytest.mark.parametrize("format", [*ENCODINGS, *READ_ONLY, "e8m0", "mxfp4"])
def test_any_cut_of_a_quantized_matrix_is_that_part_of_the_librarys_values(tmp_path, format):
    from safetensors.torch import save_file

    weight = torch.randn(384, 512, generator=torch.Generator().manual_seed(0))
    weight *= 2 ** torch.arange(12).view(3, 4).kron(torch.ones(128, 128))  # a wrong scale shows
    tensors, decoded = stored_as(format, weight.bfloat16())
    save_file(
        {f"m.{name}": t.contiguous() for name, t in tensors.items()}, tmp_path / "m.safetensors"
    )
    weights, draw = StoredWeights(WeightIndex(list_tensors(tmp_path)), "cpu"), random.Random(0)
    spec = MatrixSpec(("m",), 384, 512, "mlp")
    whole = weights.matrix(spec)

    def span(size, step):
        return range(*sorted(draw.sample(range(0, size + 1, step), 2)))

    for step in [128, 64, 32, 8, 1] * 12:
        rows, columns = [span(384, step) for _ in range(draw.randint(1, 3))], span(512, step)
        if (cut := spec.sharded(*rows, columns=columns)).shard is None:
            continue
        expected = torch.cat([decoded[list(each)][:, list(columns)] for each in rows]).float()
        for part in weights.matrix(cut), take_shard(whole, cut.shard):
            torch.testing.assert_close(part.dequantize()[0], expected, rtol=1e-6, atol=0)
            assert part.format == whole.format or step < 128
        if format.endswith("-fp8"):  # with one scale, no cut goes through a block
            assert weights.matrix(cut).format == "fp8"


@pytest.mark.parametrize("layout", [ParallelConfig(tp=4), ParallelConfig(2, pp=2, ep=2)], ids=str)
def test_a_rank_reads_only_what_it_keeps(divisible, monkeypatch, layout):
    folder, read, fill = divisible(QWEN), [], StoredWeights._fill
    monkeypatch.setattr(
        StoredWeights, "_fill", lambda *given: read.append(given[1]) or fill(*given)
    )
    stored = Path(folder, "model.safetensors").stat().st_size
    for rank in ranks_of(layout):
        read.clear()
        model = load_model(folder, read_shape(folder), cpu_kernels(), context=8, ranks=Ranks(rank))
        assert sum(each.nbytes for each in read) <= model.weight_bytes < 0.3 * stored


@pytest.mark.parametrize(
    ("family", "encoding", "layout"),
    [
        pytest.param(HYBRID, "fp8", ParallelConfig(tp=4, ep=4), marks=pytest.mark.slow),
        pytest.param(GLM, "modelopt", ParallelConfig(tp=2), marks=pytest.mark.slow),
        *(
            pytest.param(family, encoding, ParallelConfig(tp=2, ep=2), marks=pytest.mark.slow)
            for family in ("llama", "granitemoe", *FAMILIES)
            for encoding in ENCODINGS
        ),
    ],
    ids=str,
)
def test_a_quantized_model_computes_the_same_on_several_ranks(
    divisible, zygote, tmp_path, family, encoding, layout
):
    folder = quantize(divisible(family), tmp_path / "out", encoding)
    ranks = layout.settings | ({"ep_size": 1} if family == "llama" else {})

    def scores(**settings):
        with redline.Engine(folder, dtype="float32", context_length=128, **settings) as engine:
            [reply] = generate(engine, [(PROMPT, {"max_new_tokens": 1})], score_prompts=True)
        return [entry[0] for entry in reply["input_token_logprobs"][1:]]

    assert scores(**ranks) == pytest.approx(scores(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("load_format", ["safetensors", "dummy"])
@pytest.mark.parametrize(
    ("family", "ranks"), [(QWEN, 4), (HYBRID, 2), (GLM, 2), (GLM_FLASH, 2), (DEEPSEEK, 2)]
)
def test_ranks_round_dense_weights_as_one_does(divisible, zygote, family, ranks, load_format):
    settings = {"dtype": "float32", "load_format": load_format, "random_seed": 0}
    one, several = (prompt_logprobs(divisible(family), tp_size=n, **settings) for n in (1, ranks))
    assert_close(several, one)
