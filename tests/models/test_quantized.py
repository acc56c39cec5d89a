"""Quantized checkpoints in fp32, against transformers on what the format's library decodes."""

import pytest
import torch

from tests.checkpoint.folders import ENCODINGS, FAMILIES, quantize, read_tensors, rewrite
from tests.checkpoint.libraries import READ_ONLY, decode_modules, encode, encode_modules
from tests.models.scoring import assert_close, load, logprobs, reference_logprobs

MOE = "model.layers.{}.block_sparse_moe"


def stack_granite_experts(tensors, suffix="weight"):
    for block in (MOE.format(0), MOE.format(1)):
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.experts.{e}.{p}_proj.{suffix}") for e in range(8)])
            for p in ("gate", "up", "down")
        )
        if gate.ndim == 1:
            gate, up = gate[:, None], up[:, None]
        tensors[f"{block}.input_linear.{suffix}"] = torch.cat([gate, up], dim=1)
        tensors[f"{block}.output_linear.{suffix}"] = down


def assert_equals_decoded(folder, source, tmp_path):
    tensors = decode_modules(read_tensors(folder))
    if f"{MOE.format(0)}.router.layer.weight" in tensors:
        stack_granite_experts(tensors)
    decoded = rewrite(source, tmp_path / "decoded", tensors)
    assert_close(logprobs(folder), reference_logprobs(decoded))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_what_we_write_computes_what_the_library_decodes(tiny_model, tmp_path, family, encoding):
    source = tiny_model(family)
    folder = quantize(source, tmp_path / "m", encoding, shard_bytes=300_000)
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_equals_decoded(folder, source, tmp_path)


@pytest.mark.parametrize("encoding", ENCODINGS + READ_ONLY)
def test_what_the_library_writes_loads(tiny_model, tmp_path, encoding):
    source = tiny_model("qwen3_moe")
    tensors = encode_modules(read_tensors(source), encoding, lambda module: True)
    assert_equals_decoded(rewrite(source, tmp_path / "m", tensors), source, tmp_path)


@pytest.mark.parametrize("encoding", ["modelopt", "compressed-tensors", "modelopt-fp8"])
def test_gate_and_up_keep_global_scales_that_differ_tenfold(tiny_model, tmp_path, encoding):
    source = tiny_model("qwen3_moe")
    tensors = {n: t / 10 if "up_proj" in n else t for n, t in read_tensors(source).items()}
    tensors = encode_modules(tensors, encoding, lambda module: "experts" in module)
    assert_equals_decoded(rewrite(source, tmp_path / "m", tensors), source, tmp_path)


def test_formats_come_from_the_tensors_whatever_the_ignore_list_says(tiny_model, tmp_path):
    source = tiny_model("qwen3_moe")
    tensors = read_tensors(source)
    tensors = encode_modules(tensors, "modelopt", lambda m: "0.mlp" in m or "0.self_attn.q" in m)
    tensors = encode_modules(tensors, "fp8", lambda m: "1.mlp" in m or "v_proj" in m)
    declared = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*.qkv_proj", "mlp"]}
    folder = rewrite(source, tmp_path / "m", tensors, quantization_config=declared)
    assert_equals_decoded(folder, source, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_fp8_scales_may_be_narrower_than_fp32(tiny_model, tmp_path, dtype):
    source = tiny_model("llama")
    tensors = encode_modules(read_tensors(source), "fp8", lambda module: True)
    tensors = {n: t.to(dtype) if "scale" in n else t for n, t in tensors.items()}
    assert_equals_decoded(rewrite(source, tmp_path / "m", tensors), source, tmp_path)


def test_fp8_scales_may_have_compressed_tensors_name(tiny_model, tmp_path):
    folder = quantize(tiny_model("llama"), tmp_path / "a", "fp8")
    tensors = {name.removesuffix("_inv"): t for name, t in read_tensors(folder).items()}
    assert torch.equal(logprobs(rewrite(folder, tmp_path / "b", tensors)), logprobs(folder))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_widths_need_not_be_multiples_of_the_fp8_block(tiny_model, tmp_path, encoding):
    def narrowed(name, tensor):
        if "down_proj" in name:
            return tensor[:, :192]
        return tensor[:192] if "mlp" in name else tensor

    tensors = {n: narrowed(n, t) for n, t in read_tensors(tiny_model("llama")).items()}
    source = rewrite(tiny_model("llama"), tmp_path / "source", tensors, intermediate_size=192)
    assert_equals_decoded(quantize(source, tmp_path / "m", encoding), source, tmp_path)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_quantized_experts_may_be_stacked(tiny_model, tmp_path, encoding):
    single = quantize(tiny_model("granitemoe"), tmp_path / "single", encoding, ["experts"])
    tensors = read_tensors(single)
    for suffix in encode(torch.ones(128, 128), encoding):
        if suffix.startswith("weight"):
            stack_granite_experts(tensors, suffix)
    assert torch.equal(logprobs(rewrite(single, tmp_path / "m", tensors)), logprobs(single))


def test_stacked_gate_and_up_may_share_an_experts_global_scale(tiny_model, tmp_path):
    single = quantize(tiny_model("granitemoe"), tmp_path / "single", "modelopt", ["experts"])
    tensors = read_tensors(single)
    for suffix in ("weight", "weight_scale", "weight_scale_2"):
        stack_granite_experts(tensors, suffix)
    shared = "input_linear.weight_scale_2"
    tensors = {n: t[:, 0] if n.endswith(shared) else t for n, t in tensors.items()}
    assert torch.equal(logprobs(rewrite(single, tmp_path / "m", tensors)), logprobs(single))


@pytest.mark.parametrize("shape", [(8, 2), (8,), (8, 1, 1), ()], ids=str)
def test_stacked_experts_may_have_a_scale_per_tensor(tiny_model, tmp_path, shape):
    """The experts are 96 wide, so a block of 128 would straddle gate and up."""
    source, generator = tiny_model("granitemoe"), torch.Generator().manual_seed(0)
    stored, decoded = read_tensors(source), read_tensors(source)
    for name in [name for name in stored if "put_linear" in name]:
        values = stored[name][:, :192] if "input" in name else stored[name][..., :96]
        stored[name] = values = (100 * values).to(torch.float8_e4m3fn)
        size = shape if "input" in name else shape[:1]
        stored[f"{name}_scale"] = scales = (1 + torch.rand(size, generator=generator)) / 100
        decoded[name] = (values.float().view(scales.numel(), -1) * scales.view(-1, 1)).view_as(
            values
        )
    assert_close(
        logprobs(rewrite(source, tmp_path / "m", stored, intermediate_size=96)),
        reference_logprobs(rewrite(source, tmp_path / "d", decoded, intermediate_size=96)),
    )


@pytest.mark.parametrize("encoding", READ_ONLY)
def test_other_exporters_fp8_stays_quantized_in_memory(tiny_model, tmp_path, encoding):
    source = tiny_model("qwen3_moe")
    tensors = encode_modules(read_tensors(source), encoding, lambda module: True)
    ours = load(quantize(source, tmp_path / "ours", "fp8"))
    assert load(rewrite(source, tmp_path / "m", tensors)).weight_bytes <= ours.weight_bytes


@pytest.mark.parametrize(("encoding", "share"), [("fp8", 0.6), ("modelopt", 0.4)])
def test_weights_stay_quantized_in_memory(tiny_model, tmp_path, encoding, share):
    source = tiny_model("qwen3_moe")
    folder = quantize(source, tmp_path / "m", encoding)
    assert load(folder).weight_bytes < share * load(source).weight_bytes


def test_cache_scales_come_from_either_layout_and_default_to_one(tiny_model, tmp_path):
    source = tiny_model("llama")
    scales = {
        "model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.5),
        "model.layers.0.self_attn.v_proj.v_scale": torch.tensor(0.25),
        "model.layers.1.self_attn.v_scale": torch.tensor([2.0], dtype=torch.bfloat16),
    }
    folder = rewrite(source, tmp_path / "m", read_tensors(source) | scales)

    def loaded(folder):
        return [layer.attention._kv_scales for layer in load(folder)._layers]

    assert loaded(folder) == [(0.5, 0.25), (1.0, 2.0)]
    assert loaded(quantize(folder, tmp_path / "q", "fp8")) == [(0.5, 0.25), (1.0, 2.0)]
    one = read_tensors(source) | {"model.layers.1.self_attn.kv_scale": torch.tensor(3.0)}
    assert loaded(rewrite(source, tmp_path / "one", one)) == [(1.0, 1.0), (3.0, 3.0)]
    assert loaded(source) == [(1.0, 1.0), (1.0, 1.0)]
