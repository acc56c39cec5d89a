import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from redline.models import vision_tower
from redline.models.vision_tower import VisionTower
from redline.spec.model_config import read_shape
from tests.pictures import SEEING, image_processor, picture, reference_model


@pytest.mark.parametrize("size", [(136, 88), (8, 160), (40, 8)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_the_outputs_are_transformers_in_tiles_too(tiny_model, monkeypatch, size, dtype, error):
    """A GPU runs the same operations in bf16."""
    folder, image = tiny_model(SEEING), picture(*size)
    monkeypatch.setattr(vision_tower, "PATCH_TILE", 50)
    weights = load_file(folder / "model.safetensors")
    spec, cpu = read_shape(folder).vision, torch.device("cpu")
    tower = VisionTower(spec, lambda tensor: weights[tensor.name], cpu, dtype)
    inputs = image_processor(folder)(image, return_tensors="pt")
    with torch.no_grad():
        expected = reference_model(folder).model.visual(*inputs.values()).pooler_output
    found = tower(torch.tensor(np.array(image)))
    assert found.dtype == dtype
    torch.testing.assert_close(found.float(), expected, atol=error, rtol=0)
