"""A checkpoint's size in bytes and in layers, from its headers alone. Needs no torch."""

from pathlib import Path

from redline.checkpoint.shards import list_tensors


def stored_weight_bytes(folder: Path, unread_prefixes: tuple[str, ...] = ()) -> int:
    tensors = list_tensors(folder).items()
    return sum(tensor.nbytes for name, tensor in tensors if not name.startswith(unread_prefixes))


def stored_layers(folder: Path, body: str) -> int:
    """The number of layers that have tensors. `body` is the module that holds them."""
    prefix = f"{body}.layers.".lstrip(".")
    names = (name.removeprefix(prefix) for name in list_tensors(folder) if name.startswith(prefix))
    return len({name.partition(".")[0] for name in names})
