"""Builds a model on a device, from a checkpoint or from random weights."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from torch import Tensor

from redline.checkpoint.dummy import DummyWeights
from redline.checkpoint.layout import Layout
from redline.checkpoint.progress import show_progress
from redline.checkpoint.shards import list_tensors
from redline.checkpoint.stored import StoredWeights
from redline.checkpoint.wanted import Wanted
from redline.kernels.batch import Batch, KvPages
from redline.kernels.interface import Kernels
from redline.layers.loader import DeviceLoader, Survey, Weights
from redline.layers.rotary import rotation_table
from redline.models import granitemoe, llama, qwen3_5_moe, qwen3_moe
from redline.models.decoder import HEAD, Decoder, Family
from redline.spec.shape import ModelShape

_FAMILIES: dict[str, Family] = {
    "granitemoe": granitemoe.block,
    "llama": llama.block,
    "qwen3_moe": qwen3_moe.block,
    "qwen3_5_moe": qwen3_5_moe.block,
}


class Model:
    """Only launches kernels and never waits for the device, so a CUDA graph can capture it."""

    def __init__(
        self, kernels: Kernels, decoder: Decoder, rotations: Tensor, weight_bytes: int
    ) -> None:
        self._kernels = kernels
        self._decoder = decoder
        self._rotations = rotations
        self.weight_bytes = weight_bytes
        self.cache_scales = decoder.cache_scales  # of each layer's keys and values

    def forward(self, batch: Batch, caches: Sequence[KvPages]) -> Tensor:
        """The hidden state after the final norm: [tokens, hidden]."""
        return self._decoder(self._kernels, self._rotations, batch, caches)

    def draft(self, hidden: Tensor, batch: Batch, caches: Sequence[KvPages]) -> Tensor:
        """The MTP head's hidden state, whose logits guess the token after next.

        `batch` has the positions of `hidden`, and the ids of the tokens that followed them.
        """
        return self._decoder.draft(self._kernels, self._rotations, hidden, batch, caches[-1])

    def remember(self, hidden: Tensor, batch: Batch, caches: Sequence[KvPages]) -> None:
        """Only the caching of `draft`, for positions from which nothing is drafted."""
        self._decoder.remember(self._kernels, self._rotations, hidden, batch, caches[-1])

    def logits(self, hidden: Tensor, count: Tensor) -> Tensor:
        """fp32 [rows, vocab], maybe not contiguous, and not yet divided by `logits_divisor`."""
        return self._decoder.head(self._kernels, hidden, count, fp32=True)


def load_model(
    folder: Path,
    shape: ModelShape,
    kernels: Kernels,
    *,
    context: int,
    dummy: bool = False,
    seed: int = 0,
    oea_baseline: int = 0,
) -> Model:
    shape = msgspec.structs.replace(shape, oea_baseline=oea_baseline)
    weights: Weights
    if dummy:
        wanted = _survey(shape)
        weights = DummyWeights(shape, kernels.device, seed)
    else:
        layout = Layout(list_tensors(folder))
        shape = _as_stored(shape, layout)
        wanted = match_weights(shape, layout)
        weights = StoredWeights(layout, kernels.device)
    with show_progress("Loading weights", wanted.size) as advance:
        loader = DeviceLoader(weights, kernels, advance)
        decoder = Decoder(loader, shape, _FAMILIES[shape.family])
    rotations = rotation_table(shape, context).to(kernels.device)
    return Model(kernels, decoder, rotations, loader.nbytes)


def match_weights(shape: ModelShape, layout: Layout) -> Wanted:
    """What the model reads. Raises if a stored tensor is missing, unused or misshapen."""
    wanted = _survey(_as_stored(shape, layout))
    layout.check(wanted)
    return wanted


def _as_stored(shape: ModelShape, layout: Layout) -> ModelShape:
    """A stored head wins over a tie in the config, as it does in transformers."""
    if layout.holds(f"{HEAD}.weight"):
        return msgspec.structs.replace(shape, tied_head=False)
    return shape


def _survey(shape: ModelShape) -> Wanted:
    survey = Survey()
    Decoder(survey, shape, _FAMILIES[shape.family])
    survey.wanted.unread_prefixes = shape.unread_prefixes
    return survey.wanted
