"""Builds a model on a device, from a checkpoint or from random weights."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from redline.checkpoint.dummy import DummyWeights
from redline.checkpoint.progress import show_progress
from redline.checkpoint.shards import list_tensors
from redline.checkpoint.stored import StoredWeights
from redline.checkpoint.weight_index import WeightIndex
from redline.kernels.batch import Batch
from redline.kernels.interface import Kernels
from redline.layers.loader import DeviceLoader, Loader, Survey, Weights
from redline.layers.rotary import rotation_table
from redline.models import deepseek_v4, glm_moe_dsa, granitemoe, llama, qwen3_5_moe, qwen3_moe
from redline.models.decoder import HEAD, Cache, Decoder, Network
from redline.parallel.ranks import Ranks
from redline.spec.shape import ModelShape
from redline.spec.weights import ModelWeights

_FAMILIES: dict[str, Callable[[Loader, ModelShape], Network]] = {
    "granitemoe": partial(Decoder, family=granitemoe.block),
    "llama": partial(Decoder, family=llama.block),
    "qwen3_moe": partial(Decoder, family=qwen3_moe.block),
    "qwen3_5_moe": partial(Decoder, family=qwen3_5_moe.block),
    "glm_moe_dsa": partial(Decoder, family=glm_moe_dsa.block, draft=glm_moe_dsa.DRAFT_NAMES),
    "deepseek_v4": deepseek_v4.StreamDecoder,
}


class Model:
    """Only launches kernels and never waits for the device, so a CUDA graph can capture it."""

    def __init__(
        self, kernels: Kernels, decoder: Network, rotations: Tensor, weight_bytes: int
    ) -> None:
        self._kernels = kernels
        self._decoder = decoder
        self._rotations = rotations
        self.weight_bytes = weight_bytes
        self.cache_scales = decoder.cache_scales  # of each layer's keys and values

    @property
    def hidden_dtype(self) -> torch.dtype:
        """Of what `forward` returns on a GPU."""
        streams = isinstance(self._decoder, deepseek_v4.StreamDecoder)
        return torch.float32 if streams else torch.bfloat16

    def forward(self, batch: Batch, caches: Sequence[Cache]) -> Tensor:
        """[tokens, residual width]: the hidden state after the final norm, or all its streams."""
        return self._decoder(self._kernels, self._rotations, batch, caches)

    def draft(self, hidden: Tensor, batch: Batch, caches: Sequence[Cache]) -> Tensor:
        """The MTP head's hidden state, whose logits guess the token after next.

        `batch` has the positions of `hidden`, and the ids of the tokens that followed them.
        """
        return self._decoder.draft(self._kernels, self._rotations, hidden, batch, caches[-1])

    def remember(self, hidden: Tensor, batch: Batch, caches: Sequence[Cache]) -> None:
        """Only the caching of `draft`, for positions from which nothing is drafted."""
        self._decoder.remember(self._kernels, self._rotations, hidden, batch, caches[-1])

    def logits(self, hidden: Tensor, count: Tensor, *, drafted: bool = False) -> Tensor:
        """fp32 [rows, vocab], maybe not contiguous, and not yet divided by `logits_divisor`.

        `drafted` says that `hidden` came from `draft`.
        """
        return self._decoder.logits(self._kernels, hidden, count, drafted)


def load_model(
    folder: Path,
    shape: ModelShape,
    kernels: Kernels,
    *,
    context: int,
    dummy: bool = False,
    seed: int = 0,
    oea_baseline: int = 0,
    ranks: Ranks | None = None,
) -> Model:
    """`shape` is the whole model's. With `ranks`, only that rank's share is read."""
    shape = msgspec.structs.replace(shape, oea_baseline=oea_baseline)
    weights: Weights
    if dummy:
        weights = DummyWeights(shape, kernels.device, seed)
    else:
        layout = WeightIndex(list_tensors(folder))
        shape = _as_stored(shape, layout)
        match_weights(shape, layout)
        weights = StoredWeights(layout, kernels.device)
    progress = show_progress("Loading weights", _survey(shape, ranks).size)
    with nullcontext(lambda size: None) if ranks and ranks.place.rank else progress as advance:
        loader = DeviceLoader(weights, shape, kernels, advance, ranks)
        decoder = _FAMILIES[shape.family](loader, shape)
    rotations = rotation_table(shape, context).to(kernels.device)
    return Model(kernels, decoder, rotations, loader.nbytes)


def match_weights(shape: ModelShape, layout: WeightIndex) -> ModelWeights:
    """What the model reads. Raises if a stored tensor is missing, unused or misshapen."""
    model_weights = _survey(_as_stored(shape, layout))
    layout.check(model_weights)
    return model_weights


def _as_stored(shape: ModelShape, layout: WeightIndex) -> ModelShape:
    """A stored head wins over a tie in the config, as it does in transformers."""
    if layout.holds(f"{HEAD}.weight"):
        return msgspec.structs.replace(shape, tied_head=False)
    return shape


def _survey(shape: ModelShape, ranks: Ranks | None = None) -> ModelWeights:
    survey = Survey(ranks)
    _FAMILIES[shape.family](survey, shape)
    survey.model_weights.unread_prefixes = shape.unread_prefixes
    return survey.model_weights
