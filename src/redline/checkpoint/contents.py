"""What a checkpoint holds for one model: its tensors by their published names. Needs no torch."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from redline.checkpoint.shards import StoredTensor, list_tensors, read_header, unlisted_files
from redline.checkpoint.weight_index import WeightIndex
from redline.spec.errors import CheckpointError
from redline.spec.layers.weights import ModelWeights
from redline.spec.shape import ModelShape, ModuleNames
from redline.spec.vision import VisionSpec
from redline.spec.weight_formats import DTYPE_BYTES, FLOAT_DTYPES, INT4_LAYOUTS

logger = logging.getLogger(__name__)

Tensors = dict[str, StoredTensor]
# INT4's zero points share their scales' bytes in memory, and group indices are only checked.
_NOT_HELD = tuple(name for x in INT4_LAYOUTS for name in (x.zero_points, x.group_index))


def find_tensors(folder: Path, shape: ModelShape) -> Tensors:
    """The shards' tensors, and any that the model lacks and a file beside the shards supplies.

    Such a file may as well be an adapter or a second copy of the weights, so it counts only if
    it has something that is missing.
    """
    tensors = _renamed(list_tensors(folder), shape.names)
    if not (others := unlisted_files(folder)):
        return tensors
    missing = _missing(ModelWeights(replace(shape, uses_draft_head=False).weights()), tensors)
    added: Tensors = {}
    for found in _headers(others, shape.names) if missing or shape.draft else ():
        if any(map(WeightIndex(found).holds, missing)):
            for name in sorted(found.keys() - tensors.keys()):
                _add(added, name, found[name])
        elif draft := shape.draft:
            head = {name: each for name, each in found.items() if name.startswith(draft.prefix)}
            if not any(name in tensors or name in added for name in head):  # or it is another head
                added |= head
    return tensors | added


def as_stored(shape: ModelShape, tensors: Mapping[str, StoredTensor]) -> ModelShape:
    """Settles what only the tensors' names can tell."""
    # transformers drops the MTP head when it saves a model, but leaves it in the config.
    if (draft := shape.draft) and not any(name.startswith(draft.prefix) for name in tensors):
        shape = replace(shape, draft=None)
    if shape.vision and (fault := _vision_fault(shape.vision, tensors)):
        shape = replace(shape, vision=None, why_no_vision=f"the vision tower is unusable: {fault}")
    # A stored head wins over a tie in the config, as it does in transformers.
    tied = shape.tied_head and not WeightIndex(tensors).holds(f"{shape.names.head}.weight")
    layers = list(shape.layers)
    for number, layer in enumerate(layers):  # a config need not say how a table is stored
        if layer.ngram:
            prefix = shape.names.in_body(f"layers.{number}.ple.ple_embedding.ngram_embedding.")
            first = tensors.get(f"{prefix}weight") or tensors.get(f"{prefix}shard_0.weight")
            item_bytes = DTYPE_BYTES.get(first.dtype, 2) if first else 2
            layers[number] = replace(layer, ngram=replace(layer.ngram, item_bytes=item_bytes))
    return replace(shape, tied_head=tied, layers=tuple(layers))


def loaded_tensors(shape: ModelShape, tensors: Mapping[str, StoredTensor]) -> Tensors:
    """Leaves out the tensors that the model skips on purpose."""
    unread = shape.unread_prefixes
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(unread)}


def loaded_bytes(shape: ModelShape, tensors: Mapping[str, StoredTensor]) -> int:
    """The size of `loaded_tensors`, without the n-gram tables, which stay in host memory.

    Raises CheckpointError if the MTP head cannot be loaded.
    """
    loaded = loaded_tensors(shape, tensors)
    if draft := shape.loaded_draft:
        head = {name: tensor for name, tensor in loaded.items() if name.startswith(draft.prefix)}
        WeightIndex(head).check(ModelWeights(shape.draft_weights()))
    held = (
        name for name in loaded if not (".ngram_embedding." in name or name.endswith(_NOT_HELD))
    )
    return sum(loaded[name].nbytes for name in held)


def count_layers(shape: ModelShape, tensors: Mapping[str, StoredTensor]) -> int:
    """The number of layers that have tensors."""
    prefix = shape.names.in_body("layers.")
    names = (name.removeprefix(prefix) for name in tensors if name.startswith(prefix))
    return len({name.partition(".")[0] for name in names})


def _vision_fault(vision: VisionSpec, tensors: Mapping[str, StoredTensor]) -> str | None:
    """Many uploads leave the tower out, and a few quantize it. Their text is still served."""
    if not any(name.startswith(vision.prefix) for name in tensors):
        return "the checkpoint lacks its weights"
    for spec in vision.tensors():
        stored = tensors.get(spec.name)
        if not stored or stored.shape != spec.shape or stored.dtype not in FLOAT_DTYPES:
            return f"tensor {spec.name} is missing, quantized or of another shape"
    return None


def _missing(model: ModelWeights, tensors: Tensors) -> list[str]:
    """For experts, it gives the names of both ways to store them."""
    holds, names = WeightIndex(tensors).holds, [spec.name for spec in model.tensors]
    for spec in model.matrices:
        if spec.stack and holds(spec.stack.name):
            continue
        absent = [name for module in spec.modules if not holds(name := module + spec.suffix)]
        names += [*absent, spec.stack.name] if absent and spec.stack else absent
    return [name for name in names if name not in tensors]


def _headers(paths: list[Path], names: ModuleNames) -> Iterator[Tensors]:
    for path in paths:
        try:
            yield _renamed(read_header(path), names)
        except CheckpointError as error:
            logger.warning("Ignoring a file beside the model's shards: %s", error)


def _renamed(tensors: Tensors, names: ModuleNames) -> Tensors:
    renamed: Tensors = {}
    for name, tensor in tensors.items():
        for part in _parts(names.published(name), tensor, names):
            _add(renamed, *part)
    return renamed


def _parts(name: str, tensor: StoredTensor, names: ModuleNames) -> list[tuple[str, StoredTensor]]:
    for end, ends in names.joined:
        if name.endswith(end) and tensor.shape and not tensor.shape[0] % len(ends):
            shape = tensor.shape[0] // len(ends), *tensor.shape[1:]
            part = dataclasses.replace(tensor, shape=shape, nbytes=tensor.nbytes // len(ends))
            offsets = (tensor.offset + number * part.nbytes for number in range(len(ends)))
            return [
                (name.removesuffix(end) + own, dataclasses.replace(part, offset=offset))
                for own, offset in zip(ends, offsets, strict=True)
            ]
    return [(name, tensor)]


def _add(tensors: Tensors, name: str, tensor: StoredTensor) -> None:
    if name in tensors:
        raise CheckpointError(
            f"tensor {name} is stored twice, in {tensors[name].path} and in {tensor.path.name}"
        )
    tensors[name] = tensor
