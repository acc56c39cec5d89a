"""How much a checkpoint's weights take, without reading them. Needs no torch."""

from pathlib import Path

from redline.checkpoint.shards import list_tensors


def stored_weight_bytes(folder: Path) -> int:
    return sum(tensor.nbytes for tensor in list_tensors(folder).values())
