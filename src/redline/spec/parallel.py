"""How a parallel layout divides a model: each GPU's share, as a smaller model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from redline.spec.errors import SettingError
from redline.spec.shape import ModelShape
from redline.spec.weight_formats import FORMATS, WeightFormat

MAX_GPUS = 256
_GPU_WIDTH = 64  # a product's columns come in multiples of this
_ROW_ALIGNMENT = 8  # values: kernels move a token's row 16 bytes at a time


@dataclass(frozen=True)
class ParallelConfig:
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
    def is_linked(self) -> bool:
        """Whether its ranks exchange anything."""
        return self.tp * self.pp > 1

    @property
    def settings(self) -> dict[str, Any]:
        """Those that differ from the defaults."""
        sizes = {"tp_size": self.tp, "pp_size": self.pp, "dp_size": self.dp, "ep_size": self.ep}
        given = {name: size for name, size in sizes.items() if size > 1}
        return given | ({"enable_dp_attention": True} if self.dp_attention else {})

    @property
    def flags(self) -> list[str]:
        sizes = {"tp": self.tp, "pp": self.pp, "dp": self.dp, "ep": self.ep}
        words = [word for name, n in sizes.items() if n > 1 for word in (f"--{name}-size", str(n))]
        return words + ["--enable-dp-attention"] * self.dp_attention

    def __str__(self) -> str:
        data = "DP attention" if self.dp_attention else "DP"
        sizes = {"TP": self.tp, "PP": self.pp, data: self.dp, "EP": self.ep}
        return ", ".join(f"{name} {n}" for name, n in sizes.items() if n > 1) or "one GPU"


class Part(NamedTuple):
    """One of `parts` equal shares."""

    number: int = 0
    parts: int = 1

    def of(self, items: int, each: int = 1, first: int = 0) -> range:
        """Its places, where an item takes `each`. Items too few to go round are copied."""
        start, count = self.number * items // self.parts, max(items // self.parts, 1)
        return range(first + start * each, first + (start + count) * each)

    def covering(self, items: int, format: WeightFormat = "bf16") -> range:
        """For any number of items. The shares are equally long, so the last may overlap others."""
        unit = max(FORMATS[format].block_rows, 16)  # a share starts at a block of scales
        count = min(-(-items // (unit * self.parts)) * unit, items)
        start = min(self.number * count, items - count)
        return range(start, start + count)


@dataclass(frozen=True)
class RankInfo:
    """Where a rank stands. Ranks count through a stage, then the stages, then the replicas."""

    layout: ParallelConfig = ParallelConfig()
    rank: int = 0

    @property
    def tensor(self) -> Part:
        return Part(self.rank % self.layout.tp, self.layout.tp)

    @property
    def attention(self) -> Part:
        return Part(self.rank % self.layout.attention_ranks, self.layout.attention_ranks)

    @property
    def experts(self) -> Part:
        return Part(self.tensor.number // self.expert_slice.parts, self.layout.ep)

    @property
    def expert_slice(self) -> Part:
        slices = self.layout.tp // self.layout.ep
        return Part(self.rank % slices, slices)

    @property
    def stage(self) -> int:
        return self.rank // self.layout.tp % self.layout.pp

    @property
    def replica(self) -> int:
        return self.rank // (self.layout.tp * self.layout.pp)

    @property
    def attention_group(self) -> int:
        return self.tensor.number // self.layout.attention_ranks

    @property
    def cache(self) -> int:
        """Which of the `dp` caches it holds a part of."""
        return self.replica + self.attention_group

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.layout.pp - 1

    @property
    def label(self) -> str:
        """As SGLang's log has it."""
        layout = self.layout
        numbers = (
            ("DP", layout.dp, self.cache),
            ("PP", layout.pp, self.stage),
            ("TP", layout.tp, self.tensor.number),
        )
        return " ".join(f"{name}{number}" for name, size, number in numbers if size > 1)

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.label})"


class Share(ModelShape, frozen=True):
    """A shape that is sized whether or not there are kernels for it."""

    @property
    def gpu_obstacle(self) -> None:
        return None


def layout_of(settings: Any) -> ParallelConfig:
    """Of resolved settings, or of a draft whose layout is settled."""
    names = "tp_size", "pp_size", "dp_size", "ep_size", "enable_dp_attention"
    values = settings if hasattr(settings, "__getitem__") else vars(settings)
    return ParallelConfig(*(values[name] for name in names))


def places_of(layout: ParallelConfig) -> list[RankInfo]:
    return [RankInfo(layout, rank) for rank in range(layout.gpus)]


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


def tensor_share(shape: ModelShape, layout: ParallelConfig) -> ModelShape:
    """A rank's part of every layer. Latents, indexers, routers and norms are on every rank.

    Whole experts on fewer ranks take the same bytes as slices on all, so both are sized as slices.
    """
    tp, ranks = layout.tp, layout.attention_ranks
    changes: dict[str, Any] = {
        name: -(-getattr(shape, name) // tp)
        for name in ("mlp_width", "shared_width", "expert_width")
    }
    changes["vocab"] = len(Part(0, ranks).covering(shape.vocab, shape.held_as("bf16")))
    changes |= {"heads": shape.heads // ranks, "kv_heads": max(shape.kv_heads // ranks, 1)}
    if delta := shape.delta:
        heads = {"key_heads": delta.key_heads // ranks, "value_heads": delta.value_heads // ranks}
        changes["delta"] = replace(delta, **heads)
    if window := shape.window:
        changes["window"] = replace(window, output_groups=window.output_groups // ranks)
    return replace(shape, **changes)


def stage_shares(shape: ModelShape, layout: ParallelConfig) -> list[ModelShape]:
    """A rank of each pipeline stage. The last has the MTP head."""
    share = tensor_share(shape, layout)
    if layout.pp == 1:
        return [share]
    return [_stage(share, layers) for layers in stage_layers(shape, layout.pp)]


def stage_layers(shape: ModelShape, stages: int) -> list[range]:
    """As even as can be. A layer that takes another's picks stays on that one's stage."""
    starts: Sequence[int] = range(shape.layers)
    if shape.latent and shape.indexer:
        starts = [layer for layer in shape.indexer.layers if layer < shape.layers]
    evenly = (shape.layers * stage // stages for stage in range(stages))
    cuts = [min(starts, key=lambda start: abs(start - even)) for even in evenly]
    return list(itertools.starmap(range, itertools.pairwise([*cuts, shape.layers])))


def _stage(share: ModelShape, layers: range) -> ModelShape:
    last = layers.stop == share.layers

    def own(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n - layers.start for n in numbers if layers.start <= n < layers.stop + last)

    delta, indexer, window = share.delta, share.indexer, share.window
    if window:
        ratios = window.ratios[layers.start : layers.stop] + window.ratios[share.layers :]
        window = replace(window, ratios=ratios)
    return replace(
        share,
        layers=len(layers),
        tied_head=False,
        expert_layers=own(share.expert_layers),
        has_draft_head=share.has_draft_head and last,
        uses_draft_head=share.uses_draft_head and last,
        delta=delta and replace(delta, layers=own(delta.layers)),
        indexer=indexer and replace(indexer, layers=own(indexer.layers)),
        window=window,
    )


def layout_problems(
    shape: ModelShape, layout: ParallelConfig, *, on_gpu: bool = False
) -> Iterator[str]:
    tp = layout.tp
    for name, size in ("--dp-size", layout.attention_groups), ("--ep-size", layout.ep):
        if tp % size:
            yield f"{name} {size} must divide --tp-size {tp}"
            return
    ranks = layout.attention_ranks
    counts = (
        ("attention heads", shape.heads, ranks),
        ("delta-net key heads", shape.delta.key_heads if shape.delta else 0, ranks),
        ("output groups", shape.window.output_groups if shape.window else 0, ranks),
        ("MLP columns", shape.mlp_width * (len(shape.expert_layers) < shape.layers), tp),
        ("shared-expert columns", shape.shared_width, tp),
    )
    for name, count, parts in counts:
        if count % parts:
            yield f"its {count} {name} do not go into {parts} equal parts"
    if shape.kv_heads % ranks and ranks % shape.kv_heads:
        yield f"its {shape.kv_heads} key heads can be neither split nor copied over {ranks} ranks"
    if ranks > 1 and shape.hidden % (ranks * _ROW_ALIGNMENT):
        yield f"its width of {shape.hidden} is not {ranks} times a multiple of {_ROW_ALIGNMENT}"
    if layout.ep > 1 and (not shape.experts or shape.experts % layout.ep):
        yield f"its {shape.experts} experts do not go into {layout.ep} equal parts"
    parts = tp // layout.ep
    block = max(FORMATS[shape.expert_format].block_columns, on_gpu * _GPU_WIDTH)
    if parts > 1 and shape.expert_width % (parts * block):
        yield (
            f"an expert's {shape.expert_width} columns do not go into {parts} parts that are "
            f"multiples of {block}; raise --ep-size"
        )
    if any(set(layers) <= set(shape.delta_layers) for layers in stage_layers(shape, layout.pp)):
        yield f"one of {layout.pp} stages would have no attention layer"
    if on_gpu and tp > 1 and not any(layout_problems(shape, layout)):
        yield from _kernel_problems(tensor_share(shape, layout))


def _kernel_problems(share: ModelShape) -> Iterator[str]:
    if obstacle := share.gpu_obstacle:
        yield obstacle
    widths = {
        "an MLP": share.mlp_width * (len(share.expert_layers) < share.layers),
        "the shared expert": share.shared_width,
    }
    for name, width in widths.items():
        if width % _GPU_WIDTH:
            yield f"a rank's {width} columns of {name} are no multiple of {_GPU_WIDTH}"


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
