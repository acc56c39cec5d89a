"""What changes a fingerprint, and what does not."""

import os
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

from redline.checkpoint import fingerprint
from redline.checkpoint.fingerprint import difference, fingerprint_of, weights_digest
from redline.checkpoint.shards import list_tensors
from redline.engine.launch import prepare
from redline.spec.hardware import Gpu


@pytest.fixture
def tensors():
    shapes = {"dense": (96, 256), "stack": (12, 64, 128), "scales": (12, 2, 3), "norm": (999,)}
    generator = torch.Generator().manual_seed(0)
    made = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return made | {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 2, 2)}


@pytest.fixture
def digest(tmp_path_factory):
    def digest(*shards):
        folder = tmp_path_factory.mktemp("weights")
        for number, shard in enumerate(shards):
            save_file(shard, folder / f"{number}.safetensors")
        return weights_digest(list_tensors(folder))

    return digest


@pytest.fixture
def sampled(monkeypatch):
    """Treats every checkpoint as one of the largest, which get one window from each matrix."""
    monkeypatch.setattr(fingerprint, "_WINDOWS", 1)


def changed(tensors, name, index):
    tensor = tensors[name].clone()
    tensor[index] += 1
    return tensors | {name: tensor}


def test_any_one_value_of_a_small_checkpoint_shows(tensors, digest):
    rng, names = random.Random(0), [name for name in tensors if name != "empty"] * 4
    places = {(name, tuple(map(rng.randrange, tensors[name].shape))) for name in names}
    digests = {digest(changed(tensors, *place)) for place in places}
    assert len(digests | {digest(tensors)}) == len(places) + 1


def test_any_one_matrix_expert_or_scale_of_a_large_checkpoint_shows(tensors, digest, sampled):
    places = [("dense", ...), ("scalar", ...), ("norm", 998), ("scales", (7, 1, 2))]
    places += [("stack", (n, half)) for n in range(12) for half in (slice(32), slice(32, 64))]
    digests = {digest(changed(tensors, *place)) for place in places}
    assert len(digests | {digest(tensors)}) == len(places) + 1


def test_a_large_checkpoint_is_only_sampled(tensors, digest, sampled, monkeypatch):
    lengths, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *given: lengths.append(given[1]) or pread(*given))
    digest(tensors)
    assert 0 < sum(lengths) < sum(tensor.nbytes for tensor in tensors.values()) / 10


def test_names_count_and_the_split_into_files_does_not(tensors, digest, sampled):
    assert digest(tensors) == digest(*({name: each} for name, each in reversed(tensors.items())))
    one, other = tensors["dense"], tensors["dense"] + 1
    assert digest({"a": one, "b": other}) != digest({"a": other, "b": one})
    assert digest({"a": one}) != digest({"a": one.view(256, 96)})


@pytest.fixture
def fingerprint_with(tiny_model):
    def fingerprint_with(gpu=None, **settings):
        launch = prepare({"model": tiny_model("qwen3_moe"), "device": "cpu", **settings})
        return fingerprint_of(launch.shape, launch.settings, gpu, list_tensors(launch.folder))

    return fingerprint_with


DUMMY, FP8 = {"load_format": "dummy"}, {"kv_cache_dtype": "fp8"}
H100, H200, RTX = Gpu("H100", (9, 0), 0), Gpu("H200", (9, 0), 0), Gpu("RTX", (12, 0), 0)


@pytest.mark.parametrize(
    ("common", "change", "named"),
    [
        ({}, DUMMY, "the weights"),
        (DUMMY, {"random_seed": 1}, "the weights"),
        (DUMMY | {"gpu": H100}, {"gpu": H200}, "the weights"),
        (DUMMY, {"quantization": "fp8"}, "the model's config"),
        ({}, {"json_model_override_args": '{"rms_norm_eps": 0.01}'}, "the model's config"),
        ({}, {"dense_format": "fp8"}, "--dense-format"),
        ({"dense_format": "fp8"}, {"prompt_activations": "fp8"}, "--prompt-activations"),
        ({}, {"dtype": "float32"}, "--dtype"),
        ({}, FP8, "--kv-cache-dtype"),
        ({"gpu": H100}, {"gpu": RTX}, "--device"),
        ({"tp_size": 2}, {"ep_size": 2}, "--ep-size"),
        ({}, {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}, "--tp-size"),
    ],
)
def test_a_setting_that_changes_bits_is_named(fingerprint_with, common, change, named):
    found = difference(fingerprint_with(**common), fingerprint_with(**common | change))
    assert found.startswith(f"{named}: ")


def test_what_changes_no_bit_is_left_out(fingerprint_with, tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "copy")
    other = {"model": copy, "random_seed": 5, "max_total_tokens": 256, "dp_size": 2}
    assert fingerprint_with(gpu=H100) == fingerprint_with(gpu=H200, **other)


def test_a_server_that_left_its_tower_out_is_told_so(tiny_model):
    folder = tiny_model("qwen3_5_vision")
    launches = [
        prepare({"model": folder, "device": "cpu", "language_only": b}) for b in (True, False)
    ]
    ours, theirs = (fingerprint_of(each.shape, each.settings, None, {}) for each in launches)
    assert difference(ours, theirs).startswith("--language-only")


def test_the_heads_rounded_cache_is_not_taken_for_another_config(tiny_model):
    launch = prepare({"model": tiny_model("qwen3_5_moe"), "device": "cpu"})
    shapes = launch.shape, launch.shape.with_rounded_draft_cache()
    plain, rounded = (fingerprint_of(shape, launch.settings, None, {}) for shape in shapes)
    assert shapes[0] != shapes[1] and plain == rounded
