"""What the configs of INT4 and per-channel FP8 checkpoints declare."""

import json

import pytest

from redline.spec.cost.memory import declared_weight_bytes, loaded_weight_bytes
from redline.spec.errors import CheckpointError
from redline.spec.model_config import read_shape
from redline.spec.parallel import ParallelConfig
from redline.spec.sharding import check_layout, tensor_share
from tests.spec.test_model_config import QWEN, compressed

MODEL = QWEN | {"hidden_size": 512, "intermediate_size": 512, "moe_intermediate_size": 384}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
AUTOROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "data_type": "int"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
G32, G64, G128, BF16 = "int4_g32", "int4_g64", "int4_g128", "bf16"


@pytest.fixture
def shape_with(tmp_path):
    def read(quantization):
        config = MODEL | {"quantization_config": quantization}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_shape(tmp_path)

    return read


@pytest.mark.parametrize(
    ("quantization", "attention_mlp_experts_head"),
    [
        (GPTQ, (G128, G128, G128, BF16)),
        (GPTQ | {"desc_act": True, "static_groups": True, "lm_head": True}, (G128,) * 4),
        (
            GPTQ | {"dynamic": {"-:.*attn.*": {}, r"+:.*experts\.": {"group_size": 32}}},
            (BF16, G128, G32, BF16),
        ),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn"]]}, (G128, BF16, BF16, BF16)),
        (AWQ | {"modules_to_not_convert": ["attn", "model.layers.0."]}, (BF16, BF16, G64, BF16)),
        (
            AUTOROUND
            | {"block_name_to_quantize": "model.layers"}
            | {
                "extra_config": {
                    "model.layers.0.mlp": {"bits": 16},
                    r".*attn\.": {"group_size": 64},
                }
            },
            (G64, BF16, G128, BF16),
        ),
        (AUTOROUND | {"extra_config": {"lm_head": {"bits": 4}}}, (G128,) * 4),
        (compressed(("Linear", INT4 | {"actorder": "weight"})), (G32, G32, G32, BF16)),
        (
            compressed(("re:.*attn", {"num_bits": 8, "type": "float", "strategy": "channel"})),
            ("fp8_channel", BF16, BF16, BF16),
        ),
    ],
)
def test_each_tools_keys_give_the_formats(shape_with, quantization, attention_mlp_experts_head):
    shape = shape_with(quantization)
    found = shape.attention_format, shape.mlp_format, shape.expert_format, shape.head_format
    assert found == attention_mlp_experts_head


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (GPTQ, False),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, True),
        (GPTQ | {"format": "gptq_v2"}, True),
        (AUTOROUND, False),
        (AUTOROUND | {"packing_format": "auto_round:auto_gptq"}, False),
        (AUTOROUND | {"packing_format": "auto_round"}, True),
        (AUTOROUND | {"packing_format": "auto_round:gptqmodel"}, True),
    ],
)
def test_the_config_says_how_gptqs_zero_points_are_stored(shape_with, quantization, expected):
    assert shape_with(quantization).gptq_v2 == expected


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        (GPTQ | {"desc_act": True}, "desc_act is true; act-order"),
        (compressed(("Linear", INT4 | {"actorder": "group"})), 'actorder is "group"; act-order'),
        (GPTQ | {"bits": 8}, "8-bit int"),
        (GPTQ | {"dynamic": {".*attn": {"bits": 3}}}, "3-bit int"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "bad module pattern"),
        (GPTQ | {"group_size": -1}, "one scale for a row"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (AWQ | {"version": "gemv"}, "'gemv'"),
        (AUTOROUND | {"data_type": "mx_fp"}, "4-bit mx_fp"),
        (AUTOROUND | {"packing_format": "auto_round:mlx"}, "mlx"),
    ],
)
def test_other_kinds_are_refused_by_name(shape_with, quantization, cause):
    with pytest.raises(CheckpointError, match=cause):
        shape_with(quantization)


def test_a_rank_whose_experts_cut_a_group_is_counted_with_smaller_groups(shape_with):
    shape, layout = shape_with(GPTQ), ParallelConfig(2)
    check_layout(shape, layout, on_gpu=False)
    share = tensor_share(shape, layout)
    declared, down_weights = declared_weight_bytes(share), 3 * 8 * 512 * 192
    assert loaded_weight_bytes(share, declared) - declared == down_weights * (2 / 64 - 2 / 128)
