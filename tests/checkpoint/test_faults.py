"""A damaged or mismatched checkpoint is refused with one line that names the cause."""

import json
import shutil

import pytest
import torch

from redline.checkpoint.shards import list_tensors
from redline.spec.errors import CheckpointError
from tests.checkpoint.folders import quantize, read_tensors, rewrite
from tests.models.scoring import load

EXPERT = "model.layers.1.mlp.experts.5.up_proj"
ATTENTION = "model.layers.0.self_attn"
INDEX = "model.safetensors.index.json"


def assert_refused(folder, *words):
    with pytest.raises(CheckpointError) as raised:
        load(folder)
    message = str(raised.value)
    assert "\n" not in message
    assert all(word in message for word in words), message


@pytest.fixture(scope="module")
def stored(tiny_model, tmp_path_factory):
    source, root = tiny_model("qwen3_moe"), tmp_path_factory.mktemp("quantized")
    methods = ("fp8", "modelopt", "compressed-tensors")
    folders = {m: quantize(source, root / m, m, shard_bytes=1_000_000) for m in methods}
    return folders | {"bf16": source}


@pytest.fixture
def single(stored, tmp_path):
    return shutil.copytree(stored["bf16"], tmp_path / "m")


@pytest.fixture
def sharded(stored, tmp_path):
    return shutil.copytree(stored["fp8"], tmp_path / "m")


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("bf16", "lm_head.weight"),
        ("bf16", f"{ATTENTION}.k_norm.weight"),
        ("bf16", f"{EXPERT}.weight"),
        ("fp8", f"{EXPERT}.weight_scale_inv"),
        ("modelopt", f"{EXPERT}.weight_scale"),
        ("modelopt", f"{EXPERT}.weight_scale_2"),
        ("compressed-tensors", f"{EXPERT}.weight_global_scale"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(stored, tmp_path, method, name):
    tensors = read_tensors(stored[method])
    doubled = torch.stack([tensors.pop(name).flatten().view(torch.uint8)] * 2)
    assert_refused(rewrite(stored[method], tmp_path / "a", tensors), name, "missing")
    tensors[name] = doubled.view(read_tensors(stored[method])[name].dtype)
    assert_refused(rewrite(stored[method], tmp_path / "b", tensors), name, "shape [2, ")


@pytest.mark.parametrize(
    "name",
    [
        f"{ATTENTION}.q_proj.bias",
        f"{ATTENTION}.o_proj.pre_quant_scale",
        f"{EXPERT}.weight_scale_inv",  # beside a bf16 weight
        "model.layers.2.input_layernorm.weight",
        "model.layers.0.mlp.experts.8.up_proj.weight",
    ],
)
def test_an_unused_tensor_is_named(stored, tmp_path, name):
    tensors = read_tensors(stored["bf16"]) | {name: torch.ones(4)}
    assert_refused(rewrite(stored["bf16"], tmp_path / "m", tensors), name, "no place")


def test_activation_scales_and_rope_tables_are_skipped(stored, tmp_path):
    names = [f"{EXPERT}.input_scale", f"{ATTENTION}.rotary_emb.inv_freq", f"{ATTENTION}.q_scale"]
    tensors = read_tensors(stored["bf16"]) | {name: torch.ones(1) for name in names}
    folder = rewrite(stored["bf16"], tmp_path / "m", tensors)
    assert load(folder).weight_bytes == load(stored["bf16"]).weight_bytes


def test_a_transposed_or_integer_matrix_is_named(stored, tmp_path):
    tensors, name = read_tensors(stored["bf16"]), f"{EXPERT}.weight"
    transposed = rewrite(stored["bf16"], tmp_path / "a", tensors | {name: tensors[name].T})
    assert_refused(transposed, name, "[256, 128]", "[128, 256]")
    integers = tensors | {name: tensors[name].to(torch.int8)}
    assert_refused(rewrite(stored["bf16"], tmp_path / "b", integers), name, "I8")


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        ("modelopt", f"{EXPERT}.weight_scale", -1.0),
        ("modelopt", f"{EXPERT}.weight_scale", torch.nan),
        ("modelopt", f"{EXPERT}.weight_scale_2", torch.inf),
        ("compressed-tensors", f"{EXPERT}.weight_global_scale", 0.0),
        ("fp8", f"{EXPERT}.weight_scale_inv", torch.nan),
        ("fp8", f"{ATTENTION}.k_scale", 0.0),
    ],
)
def test_an_impossible_scale_is_named(stored, tmp_path, method, name, value):
    tensors = read_tensors(stored[method])
    tensors.setdefault(name, torch.ones(1)).view(-1)[-1] = value
    assert_refused(rewrite(stored[method], tmp_path / "m", tensors), name, "scale")


@pytest.mark.parametrize(
    ("scale", "cause"),
    [
        (torch.ones(128), "is fp8_channel, but"),
        (torch.ones(128, 1), "is fp8_channel, but"),
        (torch.tensor(1.0), "is per-tensor fp8, but"),
    ],
)
def test_an_expert_with_another_kind_of_fp8_scale_is_named(stored, tmp_path, scale, cause):
    tensors = read_tensors(stored["fp8"]) | {f"{EXPERT}.weight_scale_inv": scale}
    assert_refused(rewrite(stored["fp8"], tmp_path / "m", tensors), EXPERT, cause)


@pytest.mark.parametrize("value", [-1.0, torch.nan, torch.inf])
def test_an_impossible_scale_per_tensor_is_named(stored, tmp_path, value):
    name = f"{ATTENTION}.o_proj.weight_scale_inv"
    tensors = read_tensors(stored["fp8"]) | {name: torch.tensor(value)}
    assert_refused(rewrite(stored["fp8"], tmp_path / "m", tensors), name, "scale")


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_among_fp8_weights_is_named(stored, tmp_path, code):
    tensors, name = read_tensors(stored["fp8"]), f"{EXPERT}.weight"
    tensors[name].view(torch.uint8)[77, 5] = code
    assert_refused(rewrite(stored["fp8"], tmp_path / "m", tensors), name, "NaN")


@pytest.mark.parametrize("name", ["layers.2.ffn.gate.bias", "layers.0.attn.attn_sink"])
def test_a_nan_in_a_small_tensor_is_named_and_minus_infinity_loads(tiny_model, tmp_path, name):
    source = tiny_model("deepseek_v4")
    tensors = read_tensors(source)
    tensors[name][1] = torch.nan
    assert_refused(rewrite(source, tmp_path / "nan", tensors), name, "NaN")
    tensors[name][1] = -torch.inf  # switches an expert or a sink off
    assert (
        load(rewrite(source, tmp_path / "off", tensors)).weight_bytes == load(source).weight_bytes
    )


@pytest.mark.parametrize("part", [EXPERT, "up_proj"])
def test_matrices_that_run_as_one_must_share_a_format(stored, tmp_path, part):
    tensors = {n: t for n, t in read_tensors(stored["fp8"]).items() if part not in n}
    tensors |= {n: t for n, t in read_tensors(stored["bf16"]).items() if part in n}
    assert_refused(rewrite(stored["fp8"], tmp_path / "m", tensors), part, "share one format")


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(single, size):
    shard = single / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:size])
    assert_refused(single, str(shard), "cut short")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>Sign in</html>", "not a safetensors file"),
        ((4).to_bytes(8, "little") + b"[1]\xff", "damaged header"),
    ],
)
def test_a_shard_that_holds_something_else_is_named(single, content, cause):
    (single / "model.safetensors").write_bytes(content)
    assert_refused(single, "model.safetensors", cause)


def test_pickles_are_never_loaded(single):
    (single / "model.safetensors").rename(single / "pytorch_model.bin")
    assert_refused(single, "pickle")
    (single / "pytorch_model.bin").unlink()
    assert_refused(single, "no safetensors weights")


def test_a_missing_shard_is_named(sharded):
    shard = next(sharded.glob("model-00002-*"))
    shard.unlink()
    assert_refused(sharded, shard.name, "missing")


def test_an_index_cannot_point_outside_its_folder(sharded):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    assert_refused(sharded, INDEX, "../other.safetensors")


def test_the_index_decides_which_files_count(sharded):
    expected = sum(tensor.nbytes for tensor in read_tensors(sharded).values())
    shutil.copy(next(sharded.glob("model-00001-*")), sharded / "consolidated.safetensors")
    assert sum(tensor.nbytes for tensor in list_tensors(sharded).values()) == expected
    (sharded / INDEX).unlink()
    assert_refused(sharded, "is in both", "consolidated.safetensors")
