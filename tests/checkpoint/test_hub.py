import json
import subprocess
import sys
from fnmatch import fnmatch

import pytest
from huggingface_hub import constants

from redline.checkpoint.hub import locate
from redline.spec.errors import CheckpointError

NAME, COMMIT = "someone/model", "0" * 40
SMALL = {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"}
SHARDS = {"a.safetensors", "b.safetensors"}


@pytest.fixture(autouse=True)
def snapshot(tmp_path, monkeypatch):
    """Where NAME lives in an empty hub cache, with the network off."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache" / "models--someone--model" / "snapshots" / COMMIT


def put(snapshot, names):
    snapshot.mkdir(parents=True, exist_ok=True)
    refs = snapshot.parent.parent / "refs"
    refs.mkdir(exist_ok=True)
    (refs / "main").write_text(COMMIT)
    for name in names:
        (snapshot / name).parent.mkdir(exist_ok=True)
        (snapshot / name).write_text(json.dumps({"weight_map": {s: s for s in SHARDS}}))


def publish(monkeypatch, snapshot, files):
    def download(model, revision, allow_patterns):
        put(snapshot, [name for name in files if any(fnmatch(name, p) for p in allow_patterns)])
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda model, revision: sorted(files))


def test_a_folder_is_used_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate(str(tmp_path)) == locate("~") == tmp_path


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("", "empty"),
        (".", "no config.json"),
        ("weights.gguf", "is a file"),
        ("./absent", "neither a folder nor a hub name"),
        ("a/b/c", "neither a folder nor a hub name"),
        (NAME, "not in the hub cache"),
    ],
)
def test_what_is_no_model_is_refused(tmp_path, monkeypatch, model, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.gguf").touch()
    with pytest.raises(CheckpointError, match=cause):
        locate(model)


def test_a_cached_model_needs_no_network(snapshot):
    put(snapshot, SMALL | SHARDS)
    assert locate(NAME) == locate(NAME, revision=COMMIT) == snapshot


def test_only_the_needed_files_are_downloaded(snapshot, monkeypatch):
    extras = {"pytorch_model.bin", "consolidated.safetensors", "modeling.py"}
    publish(monkeypatch, snapshot, SMALL | SHARDS | extras)
    assert {path.name for path in locate(NAME, weights=False).iterdir()} == SMALL
    assert {path.name for path in locate(NAME).iterdir()} == SMALL | SHARDS


@pytest.mark.parametrize("name", ["extra_weights.safetensors", "model_mtp.safetensors"])
def test_an_mtp_head_that_the_index_leaves_out_is_downloaded(snapshot, monkeypatch, name):
    publish(monkeypatch, snapshot, SMALL | SHARDS | {name})
    assert not (locate(NAME, weights=False) / name).exists()
    assert (locate(NAME) / name).exists()


def test_named_chat_templates_are_downloaded(snapshot, monkeypatch):
    template = "additional_chat_templates/tool_use.jinja"
    publish(monkeypatch, snapshot, SMALL | {template})
    assert (locate(NAME, weights=False) / template).exists()


def test_an_interrupted_download_is_completed(snapshot, monkeypatch):
    put(snapshot, SMALL | {"a.safetensors"})
    publish(monkeypatch, snapshot, SMALL | SHARDS)
    assert (locate(NAME) / "b.safetensors").exists()


def test_a_model_with_only_pickles_is_refused(snapshot, monkeypatch):
    publish(monkeypatch, snapshot, {"config.json", "pytorch_model.bin"})
    with pytest.raises(CheckpointError, match="pickle"):
        locate(NAME)


def test_finding_and_sizing_a_folder_imports_neither_torch_nor_the_hubs_client():
    code = "import sys, redline.checkpoint.hub, redline.checkpoint.contents; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "huggingface_hub"} & set(modules)
