"""Builds a model on a device, from a checkpoint or from random weights."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from redline.checkpoint.contents import as_stored, find_tensors
from redline.checkpoint.dummy import DummyWeights
from redline.checkpoint.host_tables import find_table, map_table, random_table
from redline.checkpoint.progress import show_progress
from redline.checkpoint.stored import StoredWeights
from redline.checkpoint.weight_index import WeightIndex
from redline.kernels.interface import Kernels
from redline.layers.loader import Loader, WeightSource
from redline.models.decoder import Decoder
from redline.models.deepseek_v4 import DeepSeekV4Decoder
from redline.models.dspark import DSparkDecoder
from redline.models.glm5_next import Glm5NextDecoder
from redline.models.qwen4_exp import Qwen4Decoder
from redline.models.vision_tower import VisionTower
from redline.parallel.ranks import Ranks
from redline.spec.layers.weights import ModelWeights
from redline.spec.shape import ModelShape
from redline.spec.sharding import share_of

# The other families use `Decoder` as it is.
DECODERS: dict[str, type[Decoder]] = {
    "deepseek_v4": DeepSeekV4Decoder,
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"), Qwen4Decoder),
    "glm5_next": Glm5NextDecoder,
}


def decoder_for(share: ModelShape) -> type[Decoder]:
    return DSparkDecoder if share.dspark else DECODERS.get(share.family, Decoder)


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
) -> Decoder:
    """`shape` is the whole model's. With `ranks`, only that rank's share is read."""
    source: WeightSource
    if dummy:
        source = DummyWeights(shape, kernels.device, seed)
        tables = partial(random_table, seed)
    else:
        index = WeightIndex(find_tensors(folder, shape))
        match_weights(shape, index)
        shape = as_stored(shape, index.tensors)
        source = StoredWeights(index, kernels.device, shape.gptq_v2)
        tables = partial(map_table, index)
    ranks = ranks or Ranks()
    share = share_of(replace(shape, oea_baseline=oea_baseline), ranks.info)
    weights = share.weights()
    progress = show_progress("Loading weights", ModelWeights(weights).size)
    with nullcontext(lambda size: None) if ranks.info.rank else progress as advance:
        loader = Loader(source, share, kernels, context, advance, tables)
        loaded = loader.load(weights)
    model = decoder_for(share)(share, loaded, loader.nbytes, kernels, ranks)
    if share.loaded_vision and not ranks.info.stage:
        model.tower = VisionTower(share.loaded_vision, source.tensor, kernels.device)
        model.weight_bytes += model.tower.nbytes
    return model


def match_weights(shape: ModelShape, index: WeightIndex) -> ModelWeights:
    """Returns what the model reads. Raises if a stored tensor is missing, unused or misshapen."""
    stored = replace(as_stored(shape, index.tensors), draft=shape.draft)  # a head may be required
    wanted = ModelWeights(stored.weights(), shape.unread_prefixes)
    index.check(wanted)
    for table in wanted.tables:
        find_table(index, table)
    return wanted
