"""Reading weights in chunks on several threads, against the safetensors library."""

import os

import pytest
import torch
from safetensors.torch import save_file

from redline.checkpoint import stored
from redline.checkpoint.shards import list_tensors
from redline.checkpoint.weight_index import WeightIndex
from redline.spec.errors import CheckpointError
from redline.spec.layers.weights import MatrixSpec, TensorSpec

EXPERTS = MatrixSpec(tuple(f"e{n}" for n in range(9)), 37, 24, "experts")


@pytest.fixture
def written(tmp_path):
    """Stores nine experts in two files and two types, and returns their values."""
    values = torch.randn(9, 37, 24, generator=torch.Generator().manual_seed(0)).half().float()
    tensors = [(f"e{n}.weight", v.half() if n in (2, 3) else v) for n, v in enumerate(values)]
    save_file(dict(tensors[:6]), tmp_path / "a.safetensors")
    save_file(dict(tensors[6:]) | {"empty": torch.ones(3, 0)}, tmp_path / "b.safetensors")
    return values


@pytest.mark.parametrize("chunk_bytes", [1, 1000, 8000, 2**20])
def test_the_size_of_a_chunk_changes_no_value(written, tmp_path, monkeypatch, device, chunk_bytes):
    monkeypatch.setattr(stored, "_CHUNK_BYTES", chunk_bytes)
    weights = stored.StoredWeights(WeightIndex(list_tensors(tmp_path)), torch.device(device))
    assert torch.equal(weights.matrix(EXPERTS).values.cpu(), written)
    sharded = EXPERTS.sharded(range(5, 30), columns=range(8, 16), experts=range(1, 8))
    assert torch.equal(weights.matrix(sharded).values.cpu(), written[1:8, 5:30, 8:16])
    table = TensorSpec("e7.weight", (37, 24), "embedding").sharded(range(3, 9), axis=1)
    assert torch.equal(weights.tensor(table).cpu(), written[7, :, 3:9])
    assert weights.raw_tensor("empty").shape == (3, 0)


@pytest.mark.parametrize("spec", [EXPERTS, EXPERTS.sharded(columns=range(8))])
def test_a_shard_that_changes_during_the_load_is_named(written, tmp_path, monkeypatch, spec):
    monkeypatch.setattr(stored, "_CHUNK_BYTES", 1000)
    weights = stored.StoredWeights(WeightIndex(list_tensors(tmp_path)), torch.device("cpu"))
    shard = tmp_path / "b.safetensors"
    os.truncate(shard, shard.stat().st_size - written[0].nbytes - 1)
    with pytest.raises(CheckpointError, match=r"b\.safetensors was cut short while e7\.weight"):
        weights.matrix(spec)
    shard.unlink()
    with pytest.raises(CheckpointError, match=r"cannot read .*b\.safetensors: No such file"):
        weights.matrix(spec)
