"""`--dense-format fp8`: the values, the ranks' shares, and what the plan makes of it."""

import random

import pytest
import torch
from msgspec.structs import replace

import redline
from redline.checkpoint import dense
from redline.checkpoint.dummy import DummyWeights
from redline.checkpoint.rounding import to_fp8
from redline.engine.launch import prepare
from redline.models.load import load_model
from redline.parallel.ranks import Ranks
from redline.spec.cost.floor import step_costs
from redline.spec.cost.memory import declared_weight_bytes
from redline.spec.errors import CheckpointError
from redline.spec.layers.weights import MatrixSpec
from redline.spec.model_config import read_shape
from redline.spec.parallel import ParallelConfig, RankInfo
from redline.spec.settings.capacity import fullest_rank
from tests.checkpoint.folders import quantize, read_tensors, rewrite
from tests.checkpoint.libraries import decode_modules
from tests.engine.test_exactness import generate
from tests.engine.test_gpu_speculation import gpu  # noqa: F401
from tests.kernels.gpu_kernels import REAL, open_kernels
from tests.models.scoring import PROMPT, assert_close, cpu_kernels, reference_logprobs, score
from tests.spec.settings.test_resolve import LARGE, LARGE_FP8, settle


def rounding(folder):
    return replace(read_shape(folder), dense_format="fp8")


@pytest.mark.parametrize("experts", ["bf16", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_it_computes_what_transformers_does_with_the_dense_weights_rounded(
    tiny_model, tmp_path, experts
):
    folder = source = tiny_model("qwen3_moe")
    tensors = read_tensors(source)
    if experts == "nvfp4":
        folder = quantize(source, tmp_path / "nvfp4", "modelopt", ["experts"])
        tensors = decode_modules(read_tensors(folder))
    for name in tensors:
        if name == "lm_head.weight" or (name.endswith("_proj.weight") and ".experts." not in name):
            tensors[name] = to_fp8(tensors[name]).dequantize()[0]
    expected = reference_logprobs(rewrite(source, tmp_path / "decoded", tensors))
    shape = rounding(folder)
    model = load_model(folder, shape, cpu_kernels(), context=len(PROMPT))
    assert_close(score(model, shape, [PROMPT])[0], expected)


def test_any_share_has_the_values_of_the_whole(monkeypatch, device):
    monkeypatch.setattr(dense, "_WEIGHTS_AT_ONCE", 1)
    spec, draw = MatrixSpec(("m",), 400, 328, "mlp"), random.Random(0)
    read = DummyWeights(LARGE, torch.device(device), seed=0).matrix
    whole = to_fp8(read(spec).values[0]).dequantize()[0]

    def span(size, step):
        return range(*sorted(draw.sample([*range(0, size, step), size], 2)))

    for step in [128, 32, 1] * 6:
        rows, columns = [span(400, step) for _ in range(draw.randint(1, 3))], span(328, step)
        share = dense.read_as_fp8(read, spec.sharded(*rows, columns=columns))
        expected = torch.cat([whole[list(each)][:, list(columns)] for each in rows])
        assert torch.equal(share.dequantize()[0], expected)
        assert share.format == "fp8" or step < 128 or len(rows) > 1


def test_a_weight_that_is_not_finite_is_named(tiny_model, tmp_path):
    tensors = read_tensors(tiny_model("llama"))
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = torch.nan
    folder = rewrite(tiny_model("llama"), tmp_path / "m", tensors)
    with pytest.raises(CheckpointError, match=r"model\.layers\.1\.mlp\.up_proj hold NaN"):
        load_model(folder, rounding(folder), cpu_kernels(), context=8)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", ParallelConfig()),
        ("qwen3_5_moe", ParallelConfig()),
        ("qwen3_moe", ParallelConfig(tp=2)),
        pytest.param("glm_moe_dsa", ParallelConfig(), marks=pytest.mark.slow),
        pytest.param("glm5_next", ParallelConfig(), marks=pytest.mark.slow),
        pytest.param("deepseek_v4", ParallelConfig(), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_plan_knows_the_bytes_that_it_saves(tiny_model, family, layout):
    def weight_bytes(dense_format):
        asked = {"model": tiny_model(family), "device": "cpu", "load_format": "dummy"}
        asked |= {"speculative_algorithm": "NEXTN", "dense_format": dense_format}
        launch = prepare(asked | layout.settings)
        shape, ranks = launch.shape, Ranks(RankInfo(layout))
        kernels = cpu_kernels()
        model = load_model(launch.folder, shape, kernels, context=8, dummy=True, ranks=ranks)
        planned = fullest_rank(launch.settings, shape, declared_weight_bytes(shape), 0)
        return model.weight_bytes, planned.weights

    (held, planned), (held_fp8, planned_fp8) = map(weight_bytes, ("stored", "fp8"))
    # A CPU keeps a scale for every row of a block.
    assert held - held_fp8 == pytest.approx(planned - planned_fp8, rel=0.05) and held_fp8 < held


def test_the_floor_halves_only_the_dense_bytes():
    before, after = (
        step_costs(replace(LARGE, dense_format=each), 1, 1, 100) for each in ("stored", "fp8")
    )
    shares = {name: round(after[name].bytes / cost.bytes, 2) for name, cost in before.items()}
    assert shares == dict.fromkeys(before, 1) | {"projections": 0.5, "head": 0.5}


@pytest.mark.parametrize(
    ("shape", "rounded"), [(LARGE, "attention, the head"), (LARGE_FP8, "the head")]
)
def test_the_setting_says_what_it_rounds(shape, rounded):
    origin = settle(shape, dense_format="fp8").origins["dense_format"]
    assert (origin.source, origin.reason) == ("user", f"rounded at load: {rounded}")


@pytest.mark.parametrize("name", [pytest.param("emulated", marks=pytest.mark.slow), *REAL])
def test_a_gpu_multiplies_by_the_rounded_weights(name, pytestconfig):
    kernels, spec = open_kernels(name, pytestconfig), MatrixSpec(("m",), 200, 192, "head")
    read = DummyWeights(LARGE, kernels.device, seed=0).matrix
    matrix, x = dense.read_as_fp8(read, spec), torch.eye(192, device=kernels.device).bfloat16()
    count = torch.tensor([192], dtype=torch.int32, device=kernels.device)
    product = kernels.gemm(x, kernels.pack([matrix]), count, fp32=True)
    torch.testing.assert_close(product.T, read(spec).values[0].float(), rtol=0.07, atol=1e-5)
    assert torch.equal(product.T, matrix.dequantize()[0].bfloat16().float())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm_moe_dsa", "deepseek_v4"])
def test_a_gpu_serves_what_the_cpu_does(gpu, tiny_model, monkeypatch, family):  # noqa: F811
    """The median, because bf16 picks another entry or expert than fp32 at a few positions."""
    on_gpu = prompt_logprobs(tiny_model(family), **gpu)
    monkeypatch.undo()  # the emulator had taken the CPU's place
    on_cpu = prompt_logprobs(tiny_model(family), device="cpu")
    stored = prompt_logprobs(tiny_model(family), device="cpu", dense_format="stored")
    assert (on_gpu - on_cpu).abs().median() < (on_gpu - stored).abs().median() / 2


def prompt_logprobs(folder, **settings):
    settings = {"dense_format": "fp8", "context_length": 128} | settings
    with redline.Engine(folder, **settings) as engine:
        [reply] = generate(engine, [(PROMPT, {"max_new_tokens": 1})], score_prompts=True)
    return torch.tensor([entry[0] for entry in reply["input_token_logprobs"][1:]])
