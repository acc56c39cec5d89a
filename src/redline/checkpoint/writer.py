"""Writes tensors as safetensors shards with an index."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from redline.checkpoint.shards import INDEX, SINGLE


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")


class ShardWriter:
    """Collects tensors and writes a shard whenever they would exceed `shard_bytes`.

    That bounds its memory. A shard's final name includes the number of shards, so all keep
    temporary names until `finish`.
    """

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder = folder
        self._shard_bytes = shard_bytes
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []
        self.nbytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """The tensors go into one shard, since some engines need a weight beside its scales."""
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + nbytes > self._shard_bytes:
            self._flush()
        self._pending.update(tensors)
        self._pending_bytes += nbytes
        self.nbytes += nbytes

    def finish(self) -> None:
        self._flush()
        count = len(self._shards)
        if count == 1:
            self._temporary(0).rename(self._folder / SINGLE)
            return
        weight_map = {}
        for number, names in enumerate(self._shards):
            shard = f"model-{number + 1:05}-of-{count:05}.safetensors"
            self._temporary(number).rename(self._folder / shard)
            weight_map.update(dict.fromkeys(names, shard))
        index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
        write_json(self._folder / INDEX, index)

    def _temporary(self, number: int) -> Path:
        return self._folder / f"shard-{number}"

    def _flush(self) -> None:
        path = self._temporary(len(self._shards))
        save_file(self._pending, path, metadata={"format": "pt"})
        # safetensors makes its files private, which would lock out a server run as another user.
        path.chmod(self._folder.stat().st_mode & 0o666)
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0
