"""Everything that is settled before the core starts: the model's files, shape and settings."""

import importlib.util
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from redline.checkpoint.contents import as_stored, find_tensors, loaded_bytes, loaded_tensors
from redline.checkpoint.fingerprint import Fingerprint, cache_identity, fingerprint_of
from redline.checkpoint.hub import locate
from redline.engine.allowed_hosts import AllowedHosts
from redline.engine.probe import probe_hardware
from redline.spec.errors import SettingError
from redline.spec.model_config import read_shape
from redline.spec.settings.pending import PendingSettings
from redline.spec.settings.resolve import resolve
from redline.spec.settings.table import Settings
from redline.spec.settings.tiers import table_obstacle
from redline.spec.shape import ModelShape
from redline.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Launch:
    folder: Path
    shape: ModelShape
    settings: Settings
    fingerprint: Fingerprint = field(default_factory=dict)  # only where servers or nodes compare it
    cache_identity: str = ""  # only with a disk cache, whose files it binds to these bits


def tokenizer_folder(launch: Launch) -> Path:
    path = launch.settings.tokenizer_path
    if not path or path == launch.settings.model_path:
        return launch.folder
    local = Path(path).expanduser()
    if local.is_file() and local.name == "tokenizer.json":
        return local.parent
    return local if local.is_dir() else locate(path, weights=False)


def end_ids(launch: Launch, tokenizer: Tokenizer | None) -> list[int]:
    """The tokens that end a reply."""
    ids = {*launch.shape.eos_ids, tokenizer.eos_id if tokenizer else None}
    return sorted(token for token in ids if token is not None and 0 <= token < launch.shape.vocab)


def prepare(requested: Mapping[str, object]) -> Launch:
    """Resolves the settings, and downloads the model if need be.

    Raises SettingError or CheckpointError.
    """
    asked = PendingSettings(requested)
    model, revision = asked["model_path"], asked["revision"]
    if asked["disaggregation_mode"] != "null" and not importlib.util.find_spec("nixl"):
        raise SettingError("--disaggregation-mode needs NIXL; run `pip install nixl`")
    AllowedHosts(asked["disaggregation_allowed_hosts"])  # raises for a bad entry
    hardware = probe_hardware(gpus=asked["device"] != "cpu")
    local = Path(model).expanduser().is_dir()
    folder = locate(model, weights=False, revision=revision)
    shape = read_shape(folder, json.loads(asked["json_model_override_args"]))
    # The configs alone show most mistakes, and should do so before a long download.
    settings, loaded_shape = resolve(requested, shape, hardware, local=local)
    tensors = {}
    if settings.load_format != "dummy":
        folder = locate(model, weights=True, revision=revision)
        tensors = find_tensors(folder, shape)
        shape, stored = as_stored(shape, tensors), partial(loaded_bytes, tensors=tensors)
        settings, loaded_shape = resolve(
            requested, shape, hardware, stored_bytes=stored, local=local
        )
        tower = (vision.prefix,) if (vision := loaded_shape.loaded_vision) else ()
        of_tower = {name: tensor for name, tensor in tensors.items() if name.startswith(tower)}
        tensors = loaded_tensors(loaded_shape, tensors) | of_tower
        if settings.device == "cuda" and (why := table_obstacle(shape, hardware.free_memory)):
            raise SettingError(f"{why}; free some, or use a checkpoint with an FP8 table")
    has_disk = bool(settings.hicache_storage_backend)
    if settings.disaggregation_mode == "null" and settings.nnodes == 1 and not has_disk:
        return Launch(folder, loaded_shape, settings)
    gpu = hardware.gpus[settings.base_gpu_id] if settings.device == "cuda" else None
    fingerprint = fingerprint_of(loaded_shape, settings, gpu, tensors)
    identity = cache_identity(fingerprint, settings, hardware, tensors) if has_disk else ""
    return Launch(folder, loaded_shape, settings, fingerprint, identity)
