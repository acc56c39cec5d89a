"""A key that a family's code in transformers never mentions changes nothing, whatever it holds."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from redline.spec.model_config import FAMILIES, read_shape
from tests.spec.test_shape import each_family

# transformers ignores these, but the published configs have them and SGLang or vLLM obeys them.
OBEYED = {
    "llama": "partial_rotary_factor",
    "granitemoe": "partial_rotary_factor",
    "qwen3_moe": "partial_rotary_factor",
    "qwen3_5": "attn_output_gate output_gate_type mtp_.*",
    "qwen3_5_moe": "attn_output_gate output_gate_type mtp_.* num_local_experts",
    "glm_moe_dsa": ".*rope_interleave scoring_func moe_layer_freq num_nextn_predict_layers "
    "index_share_for_mtp_iteration",
    "glm5_next": "mhc index_kpool_compress scoring_func moe_layer_freq num_nextn_predict_layers "
    "first_k_dense_replace index_share_for_mtp_iteration",
    "deepseek_v4": "dspark_.*",
}
READ_FOR_ALL = "rope_theta rope_scaling overridden"  # the first two by transformers' base class


@each_family
def test_a_key_of_another_family_refuses_nothing(tiny_model, family):
    models = Path(find_spec("transformers").origin).parent / "models" / family
    source = "".join(
        (models / f"{x}_{family}.py").read_text() for x in ("configuration", "modeling")
    )
    keys = {key for config in FAMILIES.values() for key in config.__struct_fields__}
    keys -= set(re.findall(r"\w+", source))
    kept = "|".join(f"{OBEYED[family]} {READ_FOR_ALL}".split())
    keys = {key for key in keys if not re.fullmatch(kept, key)}
    assert len(keys) > 25
    for value in 0, 7, True, None, "x", ["x"]:
        assert read_shape(tiny_model(family), dict.fromkeys(keys, value)) == read_shape(
            tiny_model(family)
        )


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("glm_moe_dsa", {"head_dim": 0, "num_key_value_heads": 0}),
        ("qwen3_moe", {"intermediate_size": 0}),
        ("qwen3_5_moe", {"intermediate_size": 0, "mlp_only_layers": [0]}),
        ("deepseek_v4", {"intermediate_size": 0, "attention_bias": True}),
    ],
)
def test_a_size_that_no_layer_uses_refuses_nothing(tiny_model, family, keys):
    assert read_shape(tiny_model(family), keys) == read_shape(tiny_model(family))
