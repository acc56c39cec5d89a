"""The published checkpoints' listings hold exactly the tensors that the models read."""

import math
import re
from pathlib import Path

import msgspec
import pytest

from redline.checkpoint.shards import StoredTensor, list_tensors
from redline.checkpoint.weight_index import WeightIndex
from redline.models.load import match_weights
from redline.spec.cost.memory import declared_weight_bytes
from redline.spec.errors import CheckpointError
from redline.spec.model_config import read_shape


def expand(pattern):
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if not braces:
        return [pattern]
    choices = []
    for part in braces[1].split(","):
        first, *rest = part.split("..")
        choices += range(int(first), int(rest[0]) + 1, *map(int, rest[1:])) if rest else [part]
    ends = expand(pattern[braces.end() :])
    return [f"{pattern[: braces.start()]}{choice}{end}" for choice in choices for end in ends]


def read_listing(path):
    rows = [line.split("\t") for line in path.read_text().splitlines() if line[0] != "#"]
    return {
        name: StoredTensor(Path("listed"), dtype, tuple(map(int, re.findall(r"\d+", shape))), 0, 0)
        for pattern, dtype, shape, _ in rows[1:]
        for name in expand(pattern)
    }


def loaded_bytes(layout, shape):
    item_bytes = {"I64": 8, "F32": 4, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "U8": 1, "I8": 1}
    loaded = (t for n, t in layout.tensors.items() if not n.startswith(shape.unread_prefixes))
    return sum(math.prod(tensor.shape) * item_bytes[tensor.dtype] for tensor in loaded)


@pytest.mark.parametrize(
    ("name", "count", "format"),
    [("Qwen3-30B-A3B", 18867, "bf16"), ("Qwen3-30B-A3B-FP8", 37491, "fp8")],
)
def test_qwen3_30b_is_read_whole_in_the_declared_formats(shared_configs, name, count, format):
    layout = WeightIndex(read_listing(shared_configs / name / "tensors.reconstructed.tsv"))
    shape = read_shape(shared_configs / name)
    model_weights = match_weights(shape, layout)
    assert len(layout.tensors) == count
    assert round(model_weights.size / 1e8) == 305
    assert (shape.attention_format, shape.expert_format) == (format, format)
    formats = {(spec.role, layout.matrices(spec)[0].format) for spec in model_weights.matrices}
    plain = {("router", "bf16"), ("head", "bf16")}
    assert formats == plain | {("attention", format), ("experts", format)}


@pytest.mark.parametrize("drafting", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    ("name", "billions", "dense", "experts"),
    [
        ("Qwen3.5-35B-A3B", 34.7, "bf16", "bf16"),
        ("Qwen3.5-122B-A10B", 122.1, "bf16", "bf16"),
        ("Qwen3.5-122B-A10B-FP8", 122.1, "fp8", "fp8"),
        ("Qwen3.5-122B-A10B-NVFP4", 122.1, "bf16", "nvfp4"),
    ],
)
def test_qwen3_5_is_read_or_skipped_whole(shared_configs, name, billions, dense, experts, drafting):
    [listing] = (shared_configs / name).glob("tensors*.tsv")
    layout = WeightIndex(read_listing(listing))
    shape = msgspec.structs.replace(read_shape(shared_configs / name), uses_draft_head=drafting)
    model_weights = match_weights(shape, layout)
    assert drafting or round(model_weights.size / 1e9, 1) == billions
    declared = {"attention": shape.attention_format, "mlp": shape.mlp_format}
    declared["experts"] = shape.expert_format
    assert list(declared.values()) == [dense, dense, experts]
    for spec in model_weights.matrices:
        in_head = spec.modules[0].startswith("mtp.") and spec.role in declared
        expected = shape.draft_format if in_head else declared.get(spec.role, "bf16")
        assert layout.matrices(spec)[0].format == expected, spec.modules[0]
    assert declared_weight_bytes(shape) == pytest.approx(loaded_bytes(layout, shape), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "billions", "formats", "drafting"),
    [
        ("GLM-5", 743.9, "bf16 bf16 bf16 bf16", False),
        pytest.param("GLM-5-FP8", 743.9, "fp8 fp8 fp8 fp8", True, marks=pytest.mark.slow),
        pytest.param("GLM-5-NVFP4", 743.9, "bf16 nvfp4 nvfp4 bf16", True, marks=pytest.mark.slow),
        ("DeepSeek-V4-Flash", 284.3, "fp8 fp8 mxfp4 mxfp4", False),
        ("DeepSeek-V4-Flash-NVFP4", 284.3, "fp8 fp8 nvfp4 mxfp4", True),
    ],
)
def test_glm_and_deepseek_are_read_or_skipped_whole(
    shared_configs, name, billions, formats, drafting
):
    [listing] = (shared_configs / name).glob("tensors*.tsv")
    layout = WeightIndex(read_listing(listing))
    shape = msgspec.structs.replace(read_shape(shared_configs / name), uses_draft_head=drafting)
    model_weights = match_weights(shape, layout)
    assert drafting or round(model_weights.size / 1e9, 1) == billions
    assert shape.unread_prefixes == (() if drafting else shape.names.skipped)
    main = shape.attention_format, shape.mlp_format, shape.expert_format
    assert [*main, shape.draft_format] == formats.split()
    dense = shape.attention_format if "DeepSeek" in name else shape.draft_format
    head = dense, dense, shape.draft_format
    for spec in model_weights.matrices:
        in_head = spec.modules[0].startswith(shape.draft.prefix)
        declared = dict(
            zip(("attention", "mlp", "experts"), head if in_head else main, strict=True)
        )
        assert layout.matrices(spec)[0].format == declared.get(spec.role, "bf16"), spec.modules[0]
    assert declared_weight_bytes(shape) == pytest.approx(loaded_bytes(layout, shape), rel=2e-4)


def test_every_published_config_is_read_or_refused_by_its_familys_name(shared_configs):
    lacking = ("DeepSeek-V4.1",)
    for path in shared_configs.glob("*/config.json"):
        if name := next((name for name in lacking if path.parent.name.startswith(name)), None):
            with pytest.raises(CheckpointError, match=name):
                read_shape(path.parent)
        else:
            quantized = read_shape(path.parent).declared_formats != {"bf16"}
            assert quantized == bool(
                re.search("FP[48]|DeepSeek|GLM-5.3-Flash", path.parent.name)
            ), path


def test_qwen3_6_in_nvfp4_has_fp8_attention_and_a_quantized_head(shared_configs):
    shape = read_shape(shared_configs / "Qwen3.6-27B-NVFP4")
    formats = shape.attention_format, shape.mlp_format, shape.head_format, shape.draft_format
    assert formats == ("fp8", "nvfp4", "nvfp4", "bf16")
    table, mlps = 248320 * 5120, 64 * 3 * 17408 * 5120
    attention = 5120 * (48 * (10240 + 2 * 6144) + 16 * (12288 + 2 * 1024 + 6144))
    expected = 2 * table + (table + mlps) * 9 / 16 + attention
    assert declared_weight_bytes(shape) == pytest.approx(expected, rel=3e-3)


def test_real_granite_is_read_whole(granite):
    shape = read_shape(granite)
    model_weights = match_weights(shape, WeightIndex(list_tensors(granite)))
    assert (
        model_weights.size - shape.vocab * shape.hidden == 1_334_628_352
    )  # the tied head counts twice
