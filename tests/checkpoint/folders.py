"""Reads and rewrites the folders of small checkpoints."""

import json
import shutil

from safetensors.torch import load_file, save_file

from redline.checkpoint.contents import find_tensors
from redline.checkpoint.quantize import quantize_checkpoint
from redline.checkpoint.weight_index import WeightIndex
from redline.models.load import match_weights
from redline.spec.model_config import read_shape

FAMILIES = ["llama", "granitemoe", "qwen3_moe"]
ENCODINGS = ["fp8", "modelopt", "compressed-tensors"]


def read_tensors(folder):
    shards = sorted(folder.glob("*.safetensors"))
    return {name: t.clone() for shard in shards for name, t in load_file(shard).items()}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, out, tensors=None, **config):
    """A copy of `folder` with other tensors, or other values in its config."""
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("model*.safetensors*"))
    tensors = read_tensors(folder) if tensors is None else tensors
    tensors = {name: t.contiguous().clone() for name, t in tensors.items()}
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    (out / "config.json").write_text(json.dumps(read_config(folder) | config))
    return out


def quantize(folder, out, method, roles=("experts", "mlp", "attention"), **options):
    shape = read_shape(folder)
    index = WeightIndex(find_tensors(folder, shape))
    weights = match_weights(shape, index)
    quantize_checkpoint(folder, index, weights, out, method, roles, **options)
    return out
