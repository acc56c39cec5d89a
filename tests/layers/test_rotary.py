import pytest
import torch

from redline.layers.rotary import rotation_table
from redline.spec.model_config import read_shape
from tests.checkpoint.folders import FAMILIES, read_config


@pytest.mark.parametrize("family", FAMILIES)
def test_rotations_are_transformers_bits_far_into_the_context(tiny_model, family):
    from transformers import AutoConfig, AutoModel

    folder, positions = tiny_model(family), 40_000
    rotary = AutoModel.from_config(AutoConfig.from_pretrained(folder), dtype="float32").rotary_emb
    cos, sin = (t[0].chunk(2, -1)[0] for t in rotary(torch.ones(1), torch.arange(positions)[None]))
    rope = read_shape(folder).layers[0].attention.rope
    assert torch.equal(rotation_table(rope, positions), torch.cat([cos, sin], 1))


@pytest.mark.parametrize("original", [256, 65536])
def test_deepseeks_two_tables_are_transformers_bits(tiny_model, original):
    from transformers import AutoConfig
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding

    config = read_config(folder := tiny_model("deepseek_v4"))
    config["rope_scaling"]["original_max_position_embeddings"] = original
    plain, compressed, *_ = read_shape(folder, config).layers
    tables = [rotation_table(layer.attention.rope, 40_000) for layer in (plain, compressed)]
    rotary = DeepseekV4RotaryEmbedding(AutoConfig.for_model(**config))
    for table, kind in zip(tables, ("main", "compress"), strict=True):
        halves = rotary(torch.ones(1), torch.arange(40_000)[None], kind)
        assert torch.equal(table, torch.cat(halves, 2)[0])
