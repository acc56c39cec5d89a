"""A parallel layout, and the position of one rank in it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from redline.spec.weight_formats import FORMATS, WeightFormat

MAX_GPUS = 256


@dataclass(frozen=True)
class ParallelConfig:
    """The sizes of tensor, pipeline, data and expert parallelism, with SGLang's meanings.

    Expert parallelism divides the `tp` ranks of a stage, and so does DP attention. Without DP
    attention, `dp` counts whole replicas of the model.
    """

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
        """The settings that give this layout, without those that are at their defaults."""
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
        """This share's indices, where each item has `each` of them and the first is `first`.

        With fewer items than parts, several parts get the same item.
        """
        start, count = self.number * items // self.parts, max(items // self.parts, 1)
        return range(first + start * each, first + (start + count) * each)

    def covering(self, items: int, format: WeightFormat = "bf16") -> range:
        """This share of any number of rows. Shares are equally long, so the last may overlap."""
        unit = max(FORMATS[format].block_rows, 16)  # a share starts at a block of scales
        count = min(-(-items // (unit * self.parts)) * unit, items)
        start = min(self.number * count, items - count)
        return range(start, start + count)


@dataclass(frozen=True)
class RankInfo:
    """One rank of a layout, and which part of everything it holds.

    Ranks are numbered through a pipeline stage first, then the stages, and then the replicas.
    """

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
    def dp_rank(self) -> int:
        """The DP rank whose KV cache this rank holds a part of."""
        return self.replica + self.attention_group

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.layout.pp - 1

    @property
    def label(self) -> str:
        """The prefix of this rank's log lines, in SGLang's form."""
        layout = self.layout
        numbers = (
            ("DP", layout.dp, self.dp_rank),
            ("PP", layout.pp, self.stage),
            ("TP", layout.tp, self.tensor.number),
        )
        return " ".join(f"{name}{number}" for name, size, number in numbers if size > 1)

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.label})"


class SettingValues(Protocol):
    """The settings by name: `Settings`, or `PendingSettings` as far as they are settled."""

    def __getitem__(self, name: str, /) -> Any: ...


def layout_of(settings: SettingValues) -> ParallelConfig:
    names = "tp_size", "pp_size", "dp_size", "ep_size", "enable_dp_attention"
    return ParallelConfig(*(settings[name] for name in names))


def ranks_of(layout: ParallelConfig) -> list[RankInfo]:
    return [RankInfo(layout, rank) for rank in range(layout.gpus)]
