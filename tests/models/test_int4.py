"""Whole models in INT4, against transformers on the weights that compressed-tensors decodes."""

import pytest
import torch

import redline
from redline.checkpoint.contents import find_tensors, loaded_bytes
from redline.checkpoint.dummy import DummyWeights
from redline.spec.cost.memory import declared_weight_bytes
from redline.spec.layers.weights import MatrixSpec
from redline.spec.model_config import read_shape
from tests.checkpoint.folders import read_tensors, rewrite
from tests.checkpoint.int4_layouts import encode_modules, quantization_config, singly
from tests.models.scoring import assert_close, load, logprobs, reference_logprobs
from tests.models.test_quantized import stack_granite_experts


def in_int4(source, out, layout, group, symmetric=False):
    """The checkpoint's folder, and its decoded tensors."""
    stored, decoded = encode_modules(singly(read_tensors(source)), layout, group, symmetric)
    config = quantization_config(layout, group, symmetric)
    return rewrite(source, out, stored, quantization_config=config), decoded


@pytest.mark.parametrize(
    ("layout", "group", "symmetric"),
    [
        ("gptq_v2", 128, False),
        pytest.param("gptq", 128, True, marks=pytest.mark.slow),
        pytest.param("awq", 64, False, marks=pytest.mark.slow),
        pytest.param("compressed-tensors", 32, True, marks=pytest.mark.slow),
    ],
)
def test_a_model_computes_what_the_library_decodes(tiny_model, tmp_path, layout, group, symmetric):
    source = tiny_model("qwen3_moe")
    folder, decoded = in_int4(source, tmp_path / "m", layout, group, symmetric)
    assert_close(logprobs(folder), reference_logprobs(rewrite(source, tmp_path / "d", decoded)))

    shape = read_shape(folder)
    assert shape.expert_format == shape.attention_format == f"int4_g{group}"
    held = loaded_bytes(shape, find_tensors(folder, shape))
    assert held == pytest.approx(declared_weight_bytes(shape), rel=0.01)
    assert load(folder).weight_bytes < 0.4 * load(source).weight_bytes


@pytest.mark.parametrize("format", ["int4_g128", "int4_g32", "fp8_channel"])
def test_random_weights_keep_their_inputs_size_and_are_cut_like_stored_ones(tiny_model, format):
    weights = DummyWeights(read_shape(tiny_model("llama")).with_format(format), "cpu", seed=0)
    spec = MatrixSpec(("m",), 64, 512, "mlp")
    whole = weights.matrix(spec)
    assert whole.format == format
    assert float(whole.dequantize().square().sum(2).mean()) == pytest.approx(1, rel=0.1)
    part = weights.matrix(spec.sharded(range(3, 40), columns=range(192, 384)))
    assert part.scales is not None
    assert torch.equal(part.dequantize(), whole.dequantize()[:, 3:40, 192:384])


def test_compressed_tensors_may_stack_its_experts(tiny_model, tmp_path):
    single, _ = in_int4(tiny_model("granitemoe"), tmp_path / "single", "compressed-tensors", 128)
    tensors = {n: t for n, t in read_tensors(single).items() if not n.endswith("weight_shape")}
    for suffix in "weight_packed", "weight_scale", "weight_zero_point":
        stack_granite_experts(tensors, suffix)
    assert torch.equal(logprobs(rewrite(single, tmp_path / "m", tensors)), logprobs(single))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "glm_moe_dsa"])
def test_ranks_that_cut_through_groups_compute_what_the_decoded_model_does(
    tiny_model, tmp_path, family
):
    source = tiny_model(family)
    folder, decoded = in_int4(source, tmp_path / "m", "awq", 128)

    def scores(folder, **layout):
        with redline.Engine(str(folder), device="cpu", dtype="float32", **layout) as engine:
            reply = engine.generate(
                input_ids=list(range(3, 90)),
                sampling_params={"max_new_tokens": 1},
                return_logprob=True,
                logprob_start_len=0,
            )
        return torch.tensor([each[0] for each in reply["meta_info"]["input_token_logprobs"][1:]])

    assert_close(scores(folder, tp_size=2), scores(rewrite(source, tmp_path / "d", decoded)))


@pytest.mark.slow
def test_granite_in_int4_answers_a_question(granite, tmp_path, device):
    folder, _ = in_int4(granite, tmp_path / "m", "awq", 128)
    prompt = (
        "<|start_of_role|>user<|end_of_role|>What is the capital of France?<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )
    with redline.Engine(str(folder), device=device, context_length=512) as engine:
        reply = engine.generate(prompt, {"max_new_tokens": 16, "temperature": 0})
    assert "Paris" in reply["text"]
