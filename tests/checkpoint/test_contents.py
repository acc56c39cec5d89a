"""Checkpoints as tools leave them: other names, spare tensors, and files beside the shards."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from redline.checkpoint.contents import find_tensors, loaded_tensors
from redline.checkpoint.stored import StoredWeights
from redline.checkpoint.weight_index import WeightIndex
from redline.cli.main import main
from redline.engine.launch import prepare
from redline.lab.plan.model import read_model
from redline.models.load import match_weights
from redline.spec.errors import CheckpointError
from redline.spec.model_config import read_shape
from tests.checkpoint.folders import read_tensors, rewrite
from tests.models.scoring import load
from tests.models.test_sparse import assert_computes
from tests.spec.test_shape import each_family, with_draft

NEXTN = {"speculative_algorithm": "NEXTN", "device": "cpu"}


def weights_of(folder, shape):
    """Every value that the model reads, in its order."""
    index = WeightIndex(find_tensors(folder, shape))
    model, stored = match_weights(shape, index), StoredWeights(index, torch.device("cpu"))
    return [*map(stored.tensor, model.tensors), *(stored.matrix(m).values for m in model.matrices)]


def assert_same_weights(folder, source, read=read_shape):
    pairs = zip(weights_of(folder, read(folder)), weights_of(source, read(source)), strict=True)
    assert all(torch.equal(ours.float(), expected.float()) for ours, expected in pairs)


@each_family
@pytest.mark.parametrize("original_format", [True, False])
def test_a_model_that_transformers_saved_again_is_the_same_model(
    tiny_model, tmp_path, family, original_format
):
    from tests.make_tiny import load_reference

    source = tiny_model(family)
    load_reference(family, source).save_pretrained(tmp_path, save_original_format=original_format)
    assert read_shape(tmp_path) == read_shape(source)
    assert_same_weights(tmp_path, source)
    # transformers drops the MTP head, but its config still declares one.
    settings = prepare({"model": tmp_path, **NEXTN}).settings
    assert any("has no effect" in line and "no MTP head" in line for line in settings.differences())
    assert read_model(tmp_path, {}).shape.draft is None


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_vision_tower_saved_under_the_language_model_is_skipped(tiny_model, tmp_path, repeats):
    source = tiny_model("qwen3_5_moe")
    tensors = {
        name.replace("model.language_model.", "model." + "language_model." * repeats).replace(
            "model.visual.", "model.language_model.visual."
        ): tensor
        for name, tensor in read_tensors(source).items()
    }
    folder, shape = rewrite(source, tmp_path / "m", tensors), read_shape(source)
    assert_same_weights(folder, source, with_draft)
    assert not any("visual" in name for name in loaded_tensors(shape, find_tensors(folder, shape)))


def test_a_tensor_under_two_of_its_names_is_refused(tiny_model, tmp_path):
    tensors = read_tensors(source := tiny_model("deepseek_v4"))
    folder = rewrite(source, tmp_path / "m", tensors | {"lm_head.weight": tensors["head.weight"]})
    with pytest.raises(CheckpointError, match=r"head\.weight is stored twice"):
        load(folder)


def test_indexers_that_an_override_makes_spare_are_skipped(tiny_model, tmp_path):
    source, overrides = tiny_model("glm_moe_dsa"), {"index_topk_pattern": "FSS"}
    spare = tuple(f"model.layers.{number}.self_attn.indexer" for number in (1, 2))
    tensors = {n: t for n, t in read_tensors(source).items() if not n.startswith(spare)}
    reference = rewrite(source, tmp_path / "m", tensors, **overrides)
    assert_computes(source, reference, json_model_override_args=overrides)


def split_off(source, out, chosen, indexed=False):
    """Moves the tensors with these prefixes to a file beside the model's."""
    tensors = read_tensors(source)
    moved = {name: tensors.pop(name) for name in [*tensors] if name.startswith(chosen)}
    folder = rewrite(source, out, tensors)
    save_file(moved, folder / "extra_weights.safetensors")
    if indexed:
        index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    ("family", "moved"),
    [
        ("qwen3_5_moe", "mtp."),
        ("qwen3_5_moe", ("mtp.layers.0.mlp", "model.visual")),
        ("qwen3_5_moe", "model.language_model.layers.1.mlp.experts"),
        ("glm_moe_dsa", "model.layers.3."),
        ("deepseek_v4", ("mtp.", "head.")),
    ],
)
def test_a_file_beside_the_shards_supplies_what_they_lack(
    tiny_model, tmp_path, family, moved, indexed
):
    folder = split_off(tiny_model(family), tmp_path / "m", moved, indexed)
    assert_same_weights(folder, tiny_model(family), with_draft)
    assert prepare({"model": folder, **NEXTN}).settings.speculative_algorithm == "NEXTN"


def test_quantize_keeps_a_head_from_a_file_beside_the_shards(tiny_model, tmp_path):
    folder = split_off(tiny_model("qwen3_5"), tmp_path / "m", "mtp.")
    assert main(["quantize", str(folder), str(tmp_path / "out"), "--format", "fp8"]) == 0
    assert "mtp.fc.weight" in read_tensors(tmp_path / "out")


def test_files_that_supply_nothing_change_nothing(tiny_model, tmp_path, caplog):
    source = tiny_model("qwen3_5")
    folder = shutil.copytree(source, tmp_path / "m")
    other = {name: 2 * tensor for name, tensor in read_tensors(source).items()}
    save_file(other, folder / "consolidated.safetensors")
    save_file({"lora_A.weight": torch.ones(2)}, folder / "adapter_model.safetensors")
    (folder / "cut.safetensors").write_bytes(b"\x09")
    assert_same_weights(folder, source, with_draft)
    assert "cut.safetensors is cut short" in caplog.text


def test_two_files_that_both_supply_a_weight_are_refused(tiny_model, tmp_path):
    folder = split_off(tiny_model("llama"), tmp_path / "m", "lm_head.")
    shutil.copy(folder / "extra_weights.safetensors", folder / "other.safetensors")
    with pytest.raises(CheckpointError, match=r"stored twice, in .*extra_weights.* and in other"):
        load(folder)
