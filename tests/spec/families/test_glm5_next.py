"""GLM-5.3-Flash's config, cache and floors."""

import re

import pytest

from redline.spec.cost import memory
from redline.spec.cost.cards import Ceilings
from redline.spec.cost.floor import step_costs
from redline.spec.errors import CheckpointError, SettingError
from redline.spec.layers.weights import ModelWeights
from redline.spec.model_config import read_shape
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.resolve import resolve
from redline.spec.sharding import layout_problems
from tests.spec.families.test_sparse import read  # noqa: F401
from tests.spec.settings.test_resolve import machine

# ruff: noqa: F811
FLASH = {
    "model_type": "glm5_next", "vocab_size": 154880, "hidden_size": 4096, "num_hidden_layers": 45,
    "max_position_embeddings": 2**20, "num_attention_heads": 64, "intermediate_size": 12288,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256, "v_head_dim": 256,
    "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_kpool": 4,
    "n_routed_experts": 288, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "num_nextn_predict_layers": 1,
}  # fmt: skip
SMALL = {"num_hidden_layers": 4, "n_routed_experts": 8}


@pytest.mark.slow
def test_the_weights_are_as_many_as_transformers_builds(read):
    import torch
    from transformers.models.glm5_next import Glm5NextTextConfig, Glm5NextTextModel

    with torch.device("meta"):
        theirs = Glm5NextTextModel(Glm5NextTextConfig(index_kpool=4)).state_dict()
    ours = ModelWeights(read(FLASH).weights()).size - 154880 * 4096  # without the output head
    assert ours == sum(tensor.numel() for tensor in theirs.values())


def test_the_published_configs_give_each_module_its_stored_format(read, shared_configs):
    def formats(name):
        shape = read_shape(shared_configs / name)
        assert shape.with_format("bf16").layers == read(FLASH).layers
        every = ModelWeights(shape.weights()).matrices
        quantized = (each for each in every if shape.declared_format(each) != "bf16")
        return {re.sub(r".*layers\.\d+\.|_proj.*", "", each.modules[0]) for each in quantized}

    def mlps(*modules):
        return {f"{module}.{kind}" for module in modules for kind in ("gate", "up", "down")}

    assert formats("GLM-5.3-Flash-NVFP4") == mlps("mlp", "mlp.experts.0")
    latent = {f"self_attn.{kind}" for kind in ("q_a", "q_b", "kv_a", "o")}
    assert formats("GLM-5.3-Flash") == mlps("mlp", "mlp.experts.0", "mlp.shared_experts") | latent


@pytest.mark.parametrize(("dtype", "row", "key"), [("bf16", 1024, 256), ("fp8_e4m3", 528, 132)])
def test_a_page_holds_a_latent_for_each_token_and_a_key_for_each_pool(read, dtype, row, key):
    shape, least = read(FLASH), 11 * (64 * row + 16 * key)
    page = shape.cache_layout(dtype).page_bytes
    assert least <= page < least + 8192 and page % 8192 == 0
    matrices = 34 * 64 * 128 * 128 * 4
    assert matrices < memory.state_pages(shape, dtype) * page < 1.2 * matrices


def test_past_the_top_k_a_token_reads_its_picks_and_the_open_pool(read):
    shape = read(FLASH)
    assert "indexer" not in step_costs(shape, 1, 1, 2051)
    costs = step_costs(shape, 1, 1, 100_003)
    assert costs["attention"].bytes == 11 * 2051 * 1024
    assert costs["indexer"].bytes == 11 * 25_000 * 256


def test_projections_in_two_formats_each_have_their_own_rate(read):
    def seconds(*kept):
        fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        modules = [f"model.language_model.layers.{n}.self_attn" for n in range(45) if n % 4 in kept]
        shape = read(FLASH, quantization_config=fp8 | {"modules_to_not_convert": modules})
        return step_costs(shape, 1, 8192, 8192)["projections"].seconds(Ceilings(1e15, 1e15, 2e15))

    assert seconds() < seconds(3) < seconds(0, 1, 2) < seconds(0, 1, 2, 3)
    assert seconds(3) + seconds(0, 1, 2) == pytest.approx(seconds() + seconds(0, 1, 2, 3))


def test_the_nested_keys_of_the_delta_layers_win_over_the_flat_ones(read):
    nested = {"num_heads": 32, "short_conv_kernel_size": 2, "gate_lower_bound": -3}
    shape = read(FLASH, linear_num_heads=16, linear_head_dim=64, linear_attn_config=nested)
    kda = shape.layers[0].attention
    assert (kda.heads, kda.key_dim, kda.conv_width, kda.max_decay) == (32, 64, 2, 3)
    assert read(FLASH, linear_attn_config={"gate_lower_bound": None}) == read(FLASH)


def test_rope_settings_change_nothing(read):
    assert read(FLASH, rope_scaling={"rope_type": "yarn", "factor": 4}) == read(FLASH)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_gpus_can_share_the_published_model(read, ranks):
    for layout in ParallelConfig(tp=ranks), ParallelConfig(pp=ranks):
        assert not list(layout_problems(read(FLASH), layout, on_gpu=True))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"linear_head_dim": 64}, "heads of size 128"),
        ({"linear_num_heads": 3}, "in pairs"),
        ({"linear_lower_bound": -6}, "gate_lower_bound of -5"),
        ({"index_kpool": 16}, "pools of 4"),
    ],
)
def test_a_gpu_refuses_other_sizes_with_the_reason(read, changes, cause):
    assert resolve({}, read(FLASH, **SMALL), machine())[0].device == "cuda"
    with pytest.raises(SettingError, match=cause):
        resolve({"device": "cuda"}, read(FLASH, **SMALL | changes), machine())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"qk_rope_head_dim": 64}, "qk_rope_head_dim"),
        ({"index_kpool": 3}, "index_kpool"),
        ({"index_topk": 2050}, "does not divide index_topk"),
        ({"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        ({"index_kpool_compress": False}, "index_kpool_compress"),
        ({"mhc": False}, "mhc"),
        ({"linear_lower_bound": None}, "without a lower bound"),
        ({"linear_attn_config": {"gate_lower_bound": None, "safe_gate": False}}, "lower bound"),
        ({"linear_attn_config": {"gate_lower_bound": 5}}, "gate_lower_bound"),
        ({"index_topk_pattern": "FFFS" * 12}, "layer 3 has no indexer"),
        ({"num_hidden_layers": 3}, "none of the 3 layers"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(read, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(FLASH, **changes)
