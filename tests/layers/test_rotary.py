import random

import pytest
import torch

from redline.layers.rotary import rotation_table
from redline.spec.model_config import read_shape, shape_of
from tests.checkpoint.folders import FAMILIES, read_config
from tests.spec.test_model_config import LLAMA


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


def test_yarn_has_transformers_frequencies_and_magnitude_for_random_keys():
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    draw = random.Random(0).choice
    choices = {
        "beta_fast": [8, 32.0, 64.5],
        "beta_slow": [0.5, 1, 2],
        "truncate": [False, True],
        "attention_factor": [0.8, 1.0],
        "mscale": [0.707, 1.0],
        "mscale_all_dim": [0.0, 0.707, 1.0],
        "original_max_position_embeddings": [4, 4096, 262144],
    }
    for _ in range(200):
        keys = {key: draw(values) for key, values in choices.items() if draw([False, True])}
        keys |= {"rope_type": "yarn", "factor": draw([1.0, 1.5, 4.0, 40.0])}
        keys |= {"rope_theta": draw([1e4, 5e5, 1e7])}
        config = LLAMA | {"head_dim": draw([32, 64, 128]), "rope_parameters": keys}
        table = rotation_table(shape_of(config).layers[0].attention.rope, 100)
        rotary = LlamaRotaryEmbedding(LlamaConfig(**config))
        halves = (t[0].chunk(2, -1)[0] for t in rotary(torch.ones(1), torch.arange(100)[None]))
        torch.testing.assert_close(table, torch.cat([*halves], 1), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("dims", "theta", "original"), [(128, 1e6, 32768), (64, 1e7, 262144)], ids=["3", "3.5"]
)
def test_qwens_yarn_recipe_has_transformers_bits_at_the_end_of_its_context(dims, theta, original):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": original}
    config = LLAMA | {"head_dim": dims, "rope_parameters": yarn | {"rope_theta": theta}}
    shape = shape_of(config)
    last = torch.arange(4 * original - 100, 4 * original)
    rotary = LlamaRotaryEmbedding(LlamaConfig(**config))
    halves = [t[0].chunk(2, -1)[0] for t in rotary(torch.ones(1), last[None])]
    table = rotation_table(shape.layers[0].attention.rope, shape.context)
    assert torch.equal(table[-100:], torch.cat(halves, 1))
