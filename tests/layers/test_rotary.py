import pytest
import torch

from redline.layers.rotary import rotation_table
from redline.spec.model_config import read_shape
from tests.checkpoint.folders import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_rotations_are_transformers_bits_far_into_the_context(tiny_model, family):
    from transformers import AutoConfig, AutoModel

    folder, positions = tiny_model(family), 40_000
    rotary = AutoModel.from_config(AutoConfig.from_pretrained(folder), dtype="float32").rotary_emb
    cos, sin = (t[0].chunk(2, -1)[0] for t in rotary(torch.ones(1), torch.arange(positions)[None]))
    assert torch.equal(rotation_table(read_shape(folder), positions), torch.cat([cos, sin], 1))
