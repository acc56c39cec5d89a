"""A model as its config files give it, and the size of its whole checkpoint."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from redline.checkpoint.contents import (
    Tensors,
    as_stored,
    count_layers,
    find_tensors,
    loaded_bytes,
)
from redline.lab.io.tables import counted
from redline.spec.cost.memory import declared_weight_bytes
from redline.spec.errors import CheckpointError
from redline.spec.model_config import read_shape
from redline.spec.shape import ModelShape


class Model(NamedTuple):
    shape: ModelShape
    local: bool  # the user gave a folder, not a hub name
    mismatch: str | None = None  # why the weights on disk do not match the shape
    tensors: Tensors | None = None  # None if the weights are not on disk, or are not used

    def stored_bytes(self, loaded: ModelShape) -> int | None:
        """The size of the tensors that the server would load, or None if they are not on disk."""
        if self.mismatch or self.tensors is None:
            return None
        return loaded_bytes(loaded, self.tensors)

    def checkpoint_bytes(self, loaded: ModelShape) -> dict[str, int]:
        """The size of each part. The settings decide which of them the server loads."""
        text, drafting = (
            declared_weight_bytes(msgspec.structs.replace(loaded, uses_draft_head=head))
            for head in (False, loaded.draft is not None)
        )
        tower = 2 * loaded.vision.parameters if loaded.vision else 0  # in bf16
        parts = {"text": text, "mtp": drafting - text, "vision": tower}
        if loaded.table_bytes:
            parts["table"] = loaded.table_bytes
        return parts | {"total": sum(parts.values())}


def read_model(folder: Path, requested: Mapping[str, Any]) -> Model:
    overrides = json.loads(requested.get("json_model_override_args", "{}"))
    local = Path(requested.get("model_path", folder)).expanduser() == folder
    shape = read_shape(folder, overrides)
    model = Model(shape, local and "model_path" in requested)
    if requested.get("load_format") != "dummy":
        with suppress(CheckpointError):
            tensors = find_tensors(folder, shape)
            mismatch = _mismatch(shape, count_layers(shape, tensors))
            stored = shape if mismatch else as_stored(shape, tensors)
            return model._replace(shape=stored, mismatch=mismatch, tensors=tensors)
    return model


def _mismatch(shape: ModelShape, stored: int) -> str | None:
    layers = len(shape.layers)
    has_extra = shape.names.in_body(f"layers.{layers}.") in shape.names.skipped  # GLM-5's MTP head
    if stored in (0, layers, layers + has_extra):
        return None
    return (
        f"the checkpoint has {counted(stored, 'layer')}, not {layers}; "
        "--load-format dummy serves random weights"
    )
