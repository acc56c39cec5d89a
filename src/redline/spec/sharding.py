"""Divides a model among the ranks of a parallel layout, and says which layouts cannot work."""

import dataclasses
import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from redline.spec.errors import SettingError
from redline.spec.parallel import MAX_GPUS, ParallelConfig, RankInfo
from redline.spec.shape import ModelShape

_ROW_ALIGNMENT = 8  # values; kernels move a token's row 16 bytes at a time


def share_of(shape: ModelShape, rank: RankInfo) -> ModelShape:
    """The rank's part of each layer of its pipeline stage. The last stage has the MTP head."""
    numbers = stage_layers(shape, rank.layout.pp)[rank.stage]
    draft = shape.draft if rank.is_last_stage else None
    return replace(
        shape,
        rank=rank,
        first_layer=numbers.start,
        layers=tuple(shape.layers[number].shard(rank) for number in numbers),
        draft=draft and replace(draft, layer=draft.layer.shard(rank)),
        uses_draft_head=shape.uses_draft_head and rank.is_last_stage,
    )


def stage_shares(shape: ModelShape, layout: ParallelConfig) -> list[ModelShape]:
    """The share of each pipeline stage's first rank. A stage's other ranks hold as much."""
    return [share_of(shape, RankInfo(layout, stage * layout.tp)) for stage in range(layout.pp)]


def tensor_share(shape: ModelShape, layout: ParallelConfig) -> ModelShape:
    """One rank's part of every layer, whichever stage that layer is on."""
    return share_of(shape, RankInfo(dataclasses.replace(layout, pp=1)))


def stage_layers(shape: ModelShape, stages: int) -> list[range]:
    """Each stage's layer numbers, divided as evenly as the layers allow."""
    layers = shape.layers
    starts = [i for i, layer in enumerate(layers) if not layer.attention.needs_previous_layer]
    evenly = (len(layers) * stage // stages for stage in range(stages))
    cuts = [min(starts, key=lambda start: abs(start - even)) for even in evenly]
    return list(itertools.starmap(range, itertools.pairwise([*cuts, len(layers)])))


def check_layout(shape: ModelShape, layout: ParallelConfig, *, on_gpu: bool = False) -> None:
    """Raises unless the model can be divided so, and names the layouts that can."""
    if layout.gpus > MAX_GPUS:
        raise SettingError(f"{layout} takes {layout.gpus} GPUs, and the limit is {MAX_GPUS}")
    for problem in layout_problems(shape, layout, on_gpu=on_gpu):
        for gpus in range(layout.gpus, 0, -1):
            if others := layouts_of(shape, gpus, on_gpu=on_gpu):
                break
        choices = "; ".join(" ".join(each.flags) or "no layout flag" for each in others)
        raise SettingError(
            f"{layout} cannot divide this model: {problem}. On {gpus} devices, these can: {choices}"
        )


def layouts_of(shape: ModelShape, gpus: int, *, on_gpu: bool = False) -> list[ParallelConfig]:
    """Every way to put the model on exactly this many GPUs."""
    found = []
    for tp in _divisors(gpus):
        for pp, ep in itertools.product(_divisors(gpus // tp), sorted({1, tp})):
            replicas = gpus // tp // pp
            found.append(ParallelConfig(tp, pp, replicas, ep))
            if replicas == 1:
                found += [ParallelConfig(tp, pp, dp, ep, True) for dp in _divisors(tp)[1:]]
    return [each for each in found if not any(layout_problems(shape, each, on_gpu=on_gpu))]


def layout_problems(
    shape: ModelShape, layout: ParallelConfig, *, on_gpu: bool = False
) -> Iterator[str]:
    tp, ranks = layout.tp, layout.attention_ranks
    for name, size in ("--dp-size", layout.attention_groups), ("--ep-size", layout.ep):
        if tp % size:
            yield f"{name} {size} must divide --tp-size {tp}"
            return
    share = tensor_share(shape, layout)
    layers = dict.fromkeys(reversed(share.loaded_layers))  # a hybrid model ends in full attention
    found = [problem for layer in layers for problem in layer.attention.sharding_problems()]
    found += (p for x in layers for p in x.mlp.sharding_problems(on_gpu, shape.expert_format))
    if ranks > 1 and shape.hidden % (ranks * _ROW_ALIGNMENT):
        found += [
            f"its width of {shape.hidden} is not {ranks} times a multiple of {_ROW_ALIGNMENT}"
        ]
    experts = shape.moe.experts if shape.moe else 0
    if layout.ep > 1 and (not experts or experts % layout.ep):
        found += [f"its {experts} experts do not go into {layout.ep} equal parts"]
    for stage in stage_layers(shape, layout.pp):  # a stage needs pages, also to hold its state
        if all(shape.layers[i].attention.cache("bf16", 0).is_only_state for i in stage):
            found += [f"one of {layout.pp} stages would have no attention layer"]
    last_stage = stage_layers(shape, layout.pp)[-1]
    if shape.dspark and (first := shape.dspark.target_layers[0]) + 1 < last_stage.start:
        found += [f"DSpark reads layer {first}, which the last of {layout.pp} stages cannot see"]
    if on_gpu and tp > 1 and not found and (obstacle := share.gpu_obstacle):
        found += [obstacle]
    yield from dict.fromkeys(found)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
