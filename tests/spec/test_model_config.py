import json
import math
import re

import pytest

from redline.spec.errors import CheckpointError
from redline.spec.layers.rope import Llama3Scaling, RopeSpec, YarnScaling
from redline.spec.model_config import read_json, read_shape

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
QWEN = LLAMA | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "mlp_only_layers": [0],
}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FP4_WEIGHTS = {"num_bits": 4, "type": "float", "group_size": 16}
FP8_WEIGHTS = {"num_bits": 8, "type": "float", "block_structure": [128, 128]}
FP8_CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel"}


def compressed(*groups, **rest):
    named = {f"group_{i}": {"targets": [t], "weights": w} for i, (t, w) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **rest}


def rope_of(shape):
    return shape.layers[0].attention.rope


def formats(shape):
    return shape.attention_format, shape.mlp_format, shape.expert_format


@pytest.fixture
def shape_of(tmp_path):
    def read(config, overrides=None, **others):
        for name, document in (others | {"config": config}).items():
            (tmp_path / f"{name}.json").write_text(json.dumps(document))
        return read_shape(tmp_path, overrides)

    return read


def test_absent_keys_take_transformers_defaults(shape_of):
    shape = shape_of(LLAMA | {"head_dim": None, "rope_scaling": None})
    gqa = shape.layers[0].attention
    assert (gqa.kv_heads, gqa.head_dim, gqa.scale) == (4, 16, 0.25)
    assert (gqa.rope.theta, shape.norm.eps, shape.tied_head) == (10000, 1e-6, False)
    assert not shape_of(QWEN).moe.renormalize


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 500000, "rope_scaling": LLAMA3 | {"type": "llama3"}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
        {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 5e5}},
    ],
)
def test_every_spelling_of_rope_is_read(shape_of, rope):
    shape = shape_of(LLAMA | rope)
    assert (rope_of(shape).theta, rope_of(shape).scaling) == (5e5, Llama3Scaling(8, 1, 4, 512))


def test_overrides_win(shape_of):
    config = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    shape = shape_of(config, {"num_hidden_layers": 2, "rope_theta": 7.0})
    assert (len(shape.layers), rope_of(shape).theta) == (2, 7.0)
    shape = shape_of(config, {"rope_scaling": LLAMA3 | {"type": "llama3"}})
    assert (rope_of(shape).theta, rope_of(shape).scaling.factor) == (5e5, 8)
    with pytest.raises(CheckpointError, match=r"with overrides.*hidden_size"):
        shape_of(config, {"hidden_size": "wide"})


@pytest.mark.parametrize("stored", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("type_key", ["type", "rope_type"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_rope_override_wins_in_any_spelling_and_keeps_theta(
    shape_of, stored, key, type_key, nested
):
    def read(overrides):
        config = LLAMA | {stored: LLAMA3 | {"rope_type": "llama3", "rope_theta": 5e5}}
        if nested:
            config = {"model_type": "llama", "text_config": config}
        return shape_of(config, {"text_config": overrides} if nested else overrides)

    shape = read({key: {type_key: "yarn", "factor": 3, "original_max_position_embeddings": 1000}})
    magnitude = 1 + math.log(3) / 10
    assert rope_of(shape) == RopeSpec(16, 5e5, YarnScaling(3, 32, 1, 1000, magnitude))
    assert shape.context == 3000
    assert rope_of(read({key: None})) == RopeSpec(16, 5e5)
    assert rope_of(read({"rope_theta": 7})).theta == 7


def test_eos_ids_are_the_union_of_both_configs(shape_of):
    shape = shape_of(LLAMA | {"eos_token_id": 0}, generation_config={"eos_token_id": [7, 0, 100]})
    assert shape.eos_ids == (0, 7)


def test_qwen3_says_which_layers_have_experts(shape_of):
    shape = shape_of(QWEN | {"decoder_sparse_step": 2, "mlp_only_layers": [3]})
    assert [layer.mlp.width for layer in shape.layers] == [96, 32, 96, 96]


def test_a_window_that_is_off_or_never_reached_is_no_fault(shape_of):
    assert shape_of(QWEN | {"sliding_window": 16, "use_sliding_window": False}) == shape_of(QWEN)
    assert shape_of(QWEN | {"sliding_window": 2048, "use_sliding_window": True}) == shape_of(QWEN)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model_type": "deepseek_v41"}, "DeepSeek-V4.1 (model_type 'deepseek_v41') is not"),
        ({"model_type": "qwen3_5_moe", "text_config": {"model_type": "qwen4_exp_text"}}, "qwen4"),
        ({"model_type": "qwen3_5", "text_config": {"model_type": "qwen4_text"}}, "Dense Qwen4"),
        ({"model_type": "deepseek_v4", "architectures": ["DeepseekV41ForCausalLM"]}, "DeepseekV41"),
    ],
)
def test_a_successor_is_refused_by_name_even_under_its_predecessors_type(shape_of, change, name):
    with pytest.raises(CheckpointError, match=re.escape(name)):
        shape_of(LLAMA | change)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported; use one of granitemoe, llama"),
        ({"model_type": None}, "`model_type` is missing"),
        ({"model_type": ["llama"]}, "model_type"),
        ({"architectures": ["Qwen3MoeForSequenceClassification"]}, "architectures"),
        ({"attention_bias": True}, "attention_bias"),
        ({"model_type": "llama", "mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"sliding_window": 16, "use_sliding_window": True}, "sliding_window"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn"}}, "factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 1e-300}}, "factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 1e9}}, "beyond 2^31"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.9}}, "attn_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_slow": 99}}, "beta_slow"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}, "rope_theta": 1}, "rope_theta"),
        ({"rope_scaling": {"factor": 4}}, "rope_type"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"intermediate_size": 0}, "intermediate_size"),
        ({"hidden_size": 0}, "hidden_size"),
        ({"vocab_size": 1.5}, "vocab_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"moe_intermediate_size": None}, "moe_intermediate_size"),
        ({"quantization_config": {"quant_method": "exl3"}}, "exl3"),
        ({"quantization_config": FP8 | {"weight_block_size": [32, 32]}}, "weight_block_size"),
        ({"quantization_config": compressed(("Linear", {"num_bits": 8}))}, "8-bit int"),
        ({"quantization_config": MODELOPT | {"quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ({"quantization_config": MODELOPT | {"ignore": ["re:("]}}, "pattern"),
        ({"quantization_config": compressed(("Linear", {"num_bits": 4}))}, "INT4 with one scale"),
        ({"redline": {"format_version": 2}}, "newer Redline"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused(shape_of, change, cause):
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{re.escape(cause)}"):
        shape_of(QWEN | change)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (None, ("bf16", "bf16", "bf16")),
        ({"quant_method": "fp8"}, ("fp8", "fp8", "fp8")),
        (MODELOPT | {"quant_algo": "FP8"}, ("fp8", "fp8", "fp8")),
        (MODELOPT | {"quant_algo": "fp8_pb_wo"}, ("fp8", "fp8", "fp8")),
        (compressed(("Linear", FP8_CHANNELS | {"strategy": "tensor"})), ("fp8", "fp8", "fp8")),
        (FP8 | {"modules_to_not_convert": ["model.layers.1.mlp.gate"]}, ("fp8", "fp8", "fp8")),
        (FP8 | {"ignored_layers": ["self_attn"]}, ("bf16", "fp8", "fp8")),
        (MODELOPT | {"ignore": ["*.self_attn*", "model.layers.0*"]}, ("bf16", "bf16", "nvfp4")),
        (MODELOPT | {"ignore": ["*.mlp.gate"]}, ("nvfp4", "nvfp4", "nvfp4")),
        (
            FP8 | {"quantized_layers": {"mlp.experts": {"quant_algo": "NVFP4"}}},
            ("fp8", "fp8", "nvfp4"),
        ),
        (compressed(("Linear", FP4_WEIGHTS), ignore=["re:.*attn"]), ("bf16", "nvfp4", "nvfp4")),
        (
            compressed(("Linear", FP8_WEIGHTS), ("re:.*experts", FP4_WEIGHTS)),
            ("fp8", "fp8", "nvfp4"),
        ),
    ],
)
def test_declared_formats(shape_of, declared, expected):
    assert formats(shape_of(QWEN | {"quantization_config": declared})) == expected


def test_modelopts_own_file_may_be_the_only_declaration(shape_of):
    declared = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*self_attn*"]}}
    assert formats(shape_of(QWEN, hf_quant_config=declared)) == ("bf16", "nvfp4", "nvfp4")
    assert formats(shape_of(QWEN, {"quantization_config": None})) == ("bf16", "bf16", "bf16")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_read(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text('{\n"name": "é"\n}\n', encoding=encoding, newline="\r\n")
    assert read_json(path) == {"name": "é"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is missing"),
        (b"", "not valid JSON"),
        (b'{\n"a": 1,\n}', "line [23]"),
        (b'{"a": "\xe9"}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["absent", "empty", "comma", "latin-1", "deep", "list", "lfs"],
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"config\.json .*{cause}"):
        read_shape(tmp_path)


def test_granites_multipliers_are_read(shared_configs):
    shape = read_shape(shared_configs / "granite-3.1-1b-a400m-instruct")
    assert (shape.embedding_multiplier, shape.layers[0].attention.scale) == (12, 1 / 64)
    assert (shape.residual_multiplier, shape.logits_divisor) == (0.22, 6)
    assert (shape.moe.experts, shape.moe.top_k, shape.moe.width) == (32, 8, 512)


def test_half_a_character_in_a_config_or_an_override_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "\\ud800": 1}')
    with pytest.raises(CheckpointError, match=r"config\.json holds a lone surrogate"):
        read_shape(tmp_path)
    with pytest.raises(CheckpointError, match="--json-model-override-args holds a lone surrogate"):
        read_shape(tmp_path, {"\ud800": 1})
