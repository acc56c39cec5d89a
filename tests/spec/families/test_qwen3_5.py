"""Qwen3.5's config, its recurrent state in the memory budget, and the settings of speculation."""

import json

import pytest

from redline.spec.attention.gated_delta_net import GatedDeltaNetSpec
from redline.spec.cost import memory
from redline.spec.cost.floor import step_costs
from redline.spec.cost.memory import GIB
from redline.spec.errors import CheckpointError, SettingError
from redline.spec.hardware import Hardware
from redline.spec.model_config import read_shape
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.resolve import resolve
from redline.spec.sharding import layouts_of
from tests.spec.settings.test_resolve import SMALL, machine

# The sizes of Qwen3.5-122B-A10B.
TEXT = {
    "vocab_size": 248320, "hidden_size": 3072, "num_hidden_layers": 48,
    "max_position_embeddings": 262144, "num_attention_heads": 32, "num_key_value_heads": 2,
    "head_dim": 256, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024, "linear_num_key_heads": 16,
    "linear_num_value_heads": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "mtp_num_hidden_layers": 1, "rope_parameters": {"partial_rotary_factor": 0.25},
}  # fmt: skip
NVFP4 = {"quant_algo": "NVFP4", "ignore": ["*_attn*", "*shared_expert*", "mtp*"]}
HOST = Hardware(128 * GIB)


@pytest.fixture
def read(tmp_path):
    def read(overrides=None, **text):
        config = {"model_type": "qwen3_5_moe", "text_config": TEXT | text}
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": NVFP4}))
        return read_shape(tmp_path, overrides)

    return read


def delta_layers(shape):
    return [i for i, x in enumerate(shape.layers) if isinstance(x.attention, GatedDeltaNetSpec)]


def test_the_sizes_follow_from_the_config(read):
    shape = read()
    assert (len(delta_layers(shape)), shape.layers[-1].attention.rope.dims) == (36, 64)
    assert memory.cache_bytes_per_token(shape, "bf16") == 24576
    assert memory.state_bytes(shape) == 36 * 4 * (64 * 128 * 128 + 3 * 12288 + 2 * (12288 + 128))
    assert memory.declared_weight_bytes(shape) == pytest.approx(77.5e9, rel=0.005)
    costs = step_costs(shape, 1, 1, 1)
    # 9.8 billion active weights, less the embedding table, which is not multiplied.
    assert sum(cost.flops for cost in costs.values()) / 2 == pytest.approx(9.8e9 - 0.76e9, rel=0.02)
    assert costs["delta state"].bytes == 2 * 36 * 4 * 64 * 128 * 128


@pytest.mark.parametrize(
    "overrides", [{"num_hidden_layers": 8}, {"text_config": {"num_hidden_layers": 8}}]
)
def test_an_override_reaches_the_text_config(read, overrides):
    kinds = ["linear_attention", "full_attention"] * 24
    assert delta_layers(read(overrides, layer_types=kinds)) == [0, 2, 4, 6]


def test_an_object_under_text_config_keeps_the_keys_that_it_does_not_name(read):
    rope = {"rope_theta": 5e6, "partial_rotary_factor": 0.25}
    overrides = {"text_config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}
    merged = read(rope_parameters=rope | {"partial_rotary_factor": 0.5})
    assert read(overrides, rope_parameters=rope) == merged != read(rope_parameters=rope)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ({"layer_types": ["full_attention"]}, "fewer than the 48"),
        ({"layer_types": ["sliding_attention"] * 48}, "layer_types"),
        ({"num_hidden_layers": 3}, "full_attention"),
        ({"linear_num_key_heads": 5}, "does not divide"),
        ({"linear_key_head_dim": None}, "linear_key_head_dim"),
        ({"rope_parameters": {"partial_rotary_factor": 1.5}}, "partial_rotary_factor"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(read, text, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(**text)


def test_state_that_lowers_the_running_requests_shows_both_numbers_and_the_sum(read):
    plain = {"speculative_algorithm": "NONE"}
    asked = plain | {"max_running_requests": 48, "max_total_tokens": 26 * 103 * 64}
    settings, _ = resolve(asked, read(), HOST)
    assert settings.context_length == (26 * 103 - 102) * 64
    [line] = [line for line in settings.differences() if "--max-running-requests" in line]
    assert line.startswith("--max-running-requests is 26, not 48")
    assert "102 pages for its 0.15 GiB of recurrent state, and there are 2678" in line
    assert "--max-total-tokens" in line
    reason = resolve(plain, read(), HOST)[0].origins["max_running_requests"].reason
    assert "--max-total-tokens" in reason and "fp8" not in reason
    with pytest.raises(SettingError, match="give at least 6592"):
        resolve({"max_total_tokens": 6528}, read(), HOST)


def test_speculation_costs_under_a_tenth_of_the_running_requests(read):
    def capacity(**asked):
        """How many requests of 1,280 tokens a GiB of cache holds."""
        _, shape = resolve(asked, read(), HOST)
        pages = memory.state_pages(shape, "bf16") + memory.pages_for(1280)
        return GIB / (pages * 64 * memory.cache_bytes_per_token(shape, "bf16"))

    for algorithm in "NEXTN", "NGRAM":
        assert (
            0.9
            < capacity(speculative_algorithm=algorithm) / capacity(speculative_algorithm="NONE")
            < 1
        )


def test_a_gpu_serves_it_with_speculation(read):
    settings, shape = resolve(
        {"speculative_algorithm": "EAGLE"}, read({"num_hidden_layers": 4}), machine()
    )
    assert (settings.device, shape.drafts, shape.uses_draft_head) == ("cuda", 8, True)


def test_a_gpu_is_refused_for_other_sizes_with_the_reason(read):
    shape = read({"num_hidden_layers": 4, "linear_key_head_dim": 64})
    settings, _ = resolve({}, shape, machine())
    assert settings.device == "cpu" and "heads of size 128" in settings.origins["device"].reason
    with pytest.raises(SettingError, match="heads of size 128"):
        resolve({"device": "cuda"}, shape, machine())


@pytest.mark.parametrize(
    ("name", "overrides", "billions", "cache_bytes"),
    [
        ("Qwen3.5-27B", {}, 26.9, 16 * 4096),
        ("Qwen3.6-27B-NVFP4", {"quantization_config": None}, 26.9, 16 * 4096),
        ("Qwen3.8-2.4T-A95B", {}, 2419.8, 23 * 4096),
    ],
)
def test_the_dense_and_the_text_only_configs_are_read(
    shared_configs, name, overrides, billions, cache_bytes
):
    shape = read_shape(shared_configs / name, overrides)
    assert round(memory.declared_weight_bytes(shape) / 2e9, 1) == billions
    assert memory.cache_bytes_per_token(shape, "bf16") == cache_bytes
    assert shape.draft is not None


def test_the_dense_27b_runs_on_up_to_four_gpus_with_its_mtp_head(shared_configs):
    shape = read_shape(shared_configs / "Qwen3.5-27B")
    settings, loaded = resolve({"speculative_algorithm": "NEXTN"}, shape, machine())
    assert (settings.device, loaded.uses_draft_head) == ("cuda", True)
    usable = [n for n in (2, 4, 8) if ParallelConfig(n) in layouts_of(shape, n, on_gpu=True)]
    assert usable == [2, 4]  # a rank of eight would have six value heads


@pytest.mark.parametrize(("ignored", "formats"), [("visual", "fp8 fp8"), ("mtp", "fp8 bf16")])
def test_a_dense_models_formats_are_those_declared_for_its_mlps(read, ignored, formats):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "ignore": [ignored]}
    shape = read({"model_type": "qwen3_5", "intermediate_size": 256, "quantization_config": fp8})
    assert [shape.mlp_format, shape.draft_format] == formats.split() and shape.moe is None


def test_speculation_that_cannot_run_says_that_it_has_no_effect():
    settings, shape = resolve({"speculative_algorithm": "EAGLE"}, SMALL, HOST)
    assert (settings.speculative_algorithm, shape.uses_draft_head) == ("NGRAM", False)
    assert any("has no effect" in line and "no MTP head" in line for line in settings.differences())
