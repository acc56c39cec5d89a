"""How a parallel layout divides a model: each GPU's share, as a smaller model."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict, replace

from redline.spec.errors import SettingError
from redline.spec.shape import ModelShape, WeightFormat

MAX_GPUS = 256

# The columns that share a scale, which no cut may part.
_SCALE_BLOCK: dict[WeightFormat, int] = {"fp32": 1, "bf16": 1, "fp8": 128, "nvfp4": 16, "mxfp4": 32}


@dataclass(frozen=True)
class Layout:
    """With SGLang's meanings. Experts and data-parallel attention divide the `tp` ranks."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    dp_attention: bool = False

    @property
    def attention_groups(self) -> int:
        return self.dp if self.dp_attention else 1

    @property
    def attention_ranks(self) -> int:
        return self.tp // self.attention_groups

    @property
    def replicas(self) -> int:
        return 1 if self.dp_attention else self.dp

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.replicas

    @property
    def flags(self) -> list[str]:
        sizes = {"tp": self.tp, "pp": self.pp, "dp": self.dp, "ep": self.ep}
        words = [word for name, n in sizes.items() if n > 1 for word in (f"--{name}-size", str(n))]
        return words + ["--enable-dp-attention"] * self.dp_attention

    def __str__(self) -> str:
        data = "DP attention" if self.dp_attention else "DP"
        sizes = {"TP": self.tp, "PP": self.pp, data: self.dp, "EP": self.ep}
        return ", ".join(f"{name} {n}" for name, n in sizes.items() if n > 1) or "one GPU"


class Share(ModelShape, frozen=True):
    """What one GPU holds. It is sized whether or not there are kernels for it."""

    @property
    def gpu_obstacle(self) -> None:
        return None


def check_layout(shape: ModelShape, layout: Layout) -> None:
    """Raises unless the model can be divided so."""
    if layout.gpus > MAX_GPUS:
        raise SettingError(f"{layout} takes {layout.gpus} GPUs, and the limit is {MAX_GPUS}")
    for problem in _problems(shape, layout):
        raise SettingError(f"{layout} cannot divide this model: {problem}")


def layouts_of(shape: ModelShape, gpus: int) -> list[Layout]:
    """Every way to put the model on exactly this many GPUs."""
    found = []
    for tp in _divisors(gpus):
        for pp, ep in itertools.product(_divisors(gpus // tp), sorted({1, tp})):
            replicas = gpus // tp // pp
            found.append(Layout(tp, pp, replicas, ep))
            if replicas == 1:
                found += [Layout(tp, pp, dp, ep, True) for dp in _divisors(tp)[1:]]
    return [layout for layout in found if not any(_problems(shape, layout))]


def tensor_share(shape: ModelShape, layout: Layout) -> Share:
    """A rank's part of every layer. Latents, indexers, routers and norms are on every rank.

    Whole experts on fewer ranks take the same bytes as slices on all, so both are sized as slices.
    """
    tp, ranks = layout.tp, layout.attention_ranks
    changes: dict[str, Any] = {
        name: -(-getattr(shape, name) // tp)
        for name in ("vocab", "mlp_width", "shared_width", "expert_width")
    }
    changes |= {"heads": shape.heads // ranks, "kv_heads": max(shape.kv_heads // ranks, 1)}
    if delta := shape.delta:
        heads = {"key_heads": delta.key_heads // ranks, "value_heads": delta.value_heads // ranks}
        changes["delta"] = replace(delta, **heads)
    if window := shape.window:
        changes["window"] = replace(window, output_groups=window.output_groups // ranks)
    return Share(**asdict(shape) | changes)


def stage_shares(shape: ModelShape, layout: Layout) -> list[Share]:
    """A rank of each pipeline stage. The last has the MTP head."""
    share = tensor_share(shape, layout)
    if layout.pp == 1:
        return [share]
    return [_stage(share, layers) for layers in _stage_layers(shape, layout.pp)]


def _stage_layers(shape: ModelShape, stages: int) -> list[range]:
    cuts = [shape.layers * stage // stages for stage in range(stages + 1)]
    return list(itertools.starmap(range, itertools.pairwise(cuts)))


def _stage(share: Share, layers: range) -> Share:
    last = layers.stop == share.layers

    def own(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n - layers.start for n in numbers if layers.start <= n < layers.stop + last)

    delta, indexer, window = share.delta, share.indexer, share.window
    return replace(
        share,
        layers=len(layers),
        tied_head=False,
        expert_layers=own(share.expert_layers),
        has_draft_head=share.has_draft_head and last,
        uses_draft_head=share.uses_draft_head and last,
        delta=delta and replace(delta, layers=own(delta.layers)),
        indexer=indexer and replace(indexer, layers=own(indexer.layers)),
        window=window and replace(window, ratios=(*window.ratios[layers.start : layers.stop], 0)),
    )


def _problems(shape: ModelShape, layout: Layout) -> Iterator[str]:
    tp = layout.tp
    for name, size in ("--dp-size", layout.attention_groups), ("--ep-size", layout.ep):
        if tp % size:
            yield f"{name} {size} must divide --tp-size {tp}"
            return
    ranks = layout.attention_ranks
    counts = {
        "attention heads": shape.heads,
        "delta-net key heads": shape.delta.key_heads if shape.delta else 0,
        "output groups": shape.window.output_groups if shape.window else 0,
    }
    for name, count in counts.items():
        if count % ranks:
            yield f"its {count} {name} do not go into {ranks} equal parts"
    if shape.kv_heads % ranks and ranks % shape.kv_heads:
        yield f"its {shape.kv_heads} key heads can be neither split nor copied over {ranks} ranks"
    if layout.ep > 1 and (not shape.experts or shape.experts % layout.ep):
        yield f"its {shape.experts} experts do not go into {layout.ep} equal parts"
    parts, block = tp // layout.ep, _SCALE_BLOCK[shape.expert_format]
    if parts > 1 and shape.expert_width % (parts * block):
        yield (
            f"an expert's {shape.expert_width} columns do not go into {parts} parts that are "
            f"multiples of {block}; raise --ep-size"
        )
    stages = _stage_layers(shape, layout.pp)
    if any(set(layers) <= set(shape.delta_layers) for layers in stages):
        yield f"one of {layout.pp} stages would have no attention layer"


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
