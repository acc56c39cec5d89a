"""Torch-free descriptions of a decoder layer's parts, except for the attention kinds."""

import math
from collections.abc import Iterator
from typing import Literal, Self

import msgspec

from redline.spec.layers.weights import LinearSpec, MatrixSpec, Stack, TensorSpec, Weights, matrix
from redline.spec.parallel import RankInfo
from redline.spec.weight_formats import FORMATS, WeightFormat

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]

_GPU_COLUMNS = 64  # a GPU's GEMM takes a multiple of this many columns


class NormSpec(msgspec.Struct, frozen=True):
    """How a family's RMS norms work."""

    eps: float
    centred: bool = False  # the gain is one plus the stored weight

    def gain(self, module: str, width: int) -> TensorSpec:
        role: Literal["offset", "norm"] = "offset" if self.centred else "norm"
        return TensorSpec(f"{module}.weight", (width,), role, plus_one=self.centred)


class BlockSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Describes the attention or the MLP of one layer.

    Loading, memory estimates, floors and sharding checks all read this one description. Its fields
    always have the whole model's sizes. Its methods answer for the share that `rank` holds.
    """

    module: str  # the name in the checkpoint, within the layer
    hidden: int
    rank: RankInfo = RankInfo()

    def shard(self, rank: RankInfo) -> Self:
        return msgspec.structs.replace(self, rank=rank)

    def weights(self, name: str) -> Weights:
        """All that the layer is given when it is built. `name` is the module's full name."""
        raise NotImplementedError

    def workspace_bytes(self) -> int:
        """An upper estimate of the activations for one token of a step, on a GPU."""
        raise NotImplementedError


def uneven(count: int, what: str, parts: int) -> Iterator[str]:
    if count % parts:
        yield f"its {count} {what} do not go into {parts} equal parts"


class MlpSpec(BlockSpec, frozen=True, kw_only=True):
    """down(silu(gate x) * up x). Each tensor-parallel rank has a slice of the width."""

    module: str = "mlp"
    width: int
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    limit: float = math.inf  # caps the gate, and clamps up on both sides

    def weights(self, name: str) -> Weights:
        own, (gate, up, down) = self.rank.tensor.of(self.width), self.projections
        inner = (matrix(f"{name}.{each}", self.width, self.hidden, "mlp") for each in (gate, up))
        outer = matrix(f"{name}.{down}", self.hidden, self.width, "mlp")
        return {
            "up": LinearSpec(*(each.sharded(own) for each in inner), gated=True, limit=self.limit),
            "down": LinearSpec(outer.sharded(columns=own)),
        }

    def workspace_bytes(self) -> int:
        return 4 * self.width // self.rank.layout.tp

    def sharding_problems(self, on_gpu: bool, expert_format: WeightFormat) -> Iterator[str]:
        parts = self.rank.layout.tp
        columns = "MLP columns" if self.module == "mlp" else "shared-expert columns"
        yield from uneven(self.width, columns, parts)
        if on_gpu and parts > 1 and (own := self.width // parts) % _GPU_COLUMNS:
            yield f"a rank's {own} {columns} are no multiple of {_GPU_COLUMNS}"


class MoeSpec(MlpSpec, frozen=True, kw_only=True):
    """A router, its experts, and maybe a shared expert that every token gets.

    The inherited fields describe one routed expert. Every rank routes every token, and runs its
    slice of the experts that it holds. Module names are relative to `module`.
    """

    experts: int
    top_k: int
    shared_width: int = 0
    # With a softmax, the shared expert has a sigmoid gate. Otherwise it has none, and experts are
    # chosen by score plus a bias, or looked up by token id in a table.
    scoring: Scoring = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    hashed_vocab: int = 0  # the token ids in that table, or 0 for the bias
    router: str = "gate"
    router_tensor: str = "gate.e_score_correction_bias"  # the bias, or the table
    shared_module: str = "shared_expert"
    # A checkpoint stores experts one by one, or as these two tensors: gate above up, and down.
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")

    def weights(self, name: str) -> Weights:
        hidden, width, (gate, up, down) = self.hidden, self.width, self.projections
        held, own = self.rank.experts.of(self.experts), self.rank.expert_slice.of(width)
        gate_up_stack, down_stack = (f"{name}.{tensor}" for tensor in self.stacked)

        def experts(projection: str, rows: int, columns: int, stack: Stack) -> MatrixSpec:
            modules = tuple(f"{name}.experts.{e}.{projection}" for e in range(self.experts))
            return MatrixSpec(modules, rows, columns, "experts", stack)

        weights: Weights = {}
        logits = [matrix(f"{name}.{self.router}", self.experts, hidden, "router")]
        if self.scoring != "softmax":
            tensor, table = f"{name}.{self.router_tensor}", (self.hashed_vocab, self.top_k)
            if self.hashed_vocab:
                weights["table"] = TensorSpec(tensor, table, "ids", bound=self.experts)
            else:
                weights["bias"] = TensorSpec(tensor, (self.experts,), "bias")
        elif self.shared_width:
            logits.append(matrix(f"{name}.shared_expert_gate", 1, hidden, "router"))
        if self.shared_width:
            weights["shared"] = self._shared.weights(f"{name}.{self.shared_module}")
        inner = (
            experts(each, width, hidden, Stack(gate_up_stack, part, 2)).sharded(own, experts=held)
            for part, each in enumerate((gate, up))
        )
        outer = experts(down, hidden, width, Stack(down_stack))
        return weights | {
            "router": LinearSpec(*logits),
            "up": LinearSpec(*inner, gated=True, limit=self.limit),
            "down": LinearSpec(outer.sharded(columns=own, experts=held)),
        }

    def workspace_bytes(self) -> int:
        routed = self.top_k * (4 * self.hidden + super().workspace_bytes())
        return routed + self._shared.workspace_bytes()

    def sharding_problems(self, on_gpu: bool, expert_format: WeightFormat) -> Iterator[str]:
        yield from self._shared.sharding_problems(on_gpu, expert_format)
        parts = self.rank.expert_slice.parts
        block = max(FORMATS[expert_format].column_step, on_gpu * _GPU_COLUMNS)
        if parts > 1 and self.width % (parts * block):
            yield (
                f"an expert's {self.width} columns do not go into {parts} parts that are "
                f"multiples of {block}; raise --ep-size"
            )

    @property
    def _shared(self) -> MlpSpec:
        same = {field: getattr(self, field) for field in ("hidden", "rank", "projections", "limit")}
        return MlpSpec(module=self.shared_module, width=self.shared_width, **same)


class HyperConnectionSpec(msgspec.Struct, frozen=True, tag=True):
    """The residual is `count` streams, which are mixed before and after each block."""

    count: int
    rounds: int  # of Sinkhorn's normalization
    eps: float
    averaged_end: bool = False  # the final norm takes their mean, and the MTP head has one stream

    def weights(self, name: str, hidden: int, *, last: bool) -> Weights:
        """The `last` connection only reads the streams."""
        if last and self.averaged_end:
            return {}
        logits = self.count if last else (2 + self.count) * self.count
        return {
            "projection": TensorSpec(f"{name}_fn", (logits, self.count * hidden), "projection"),
            "offsets": TensorSpec(f"{name}_base", (logits,), "offset"),
            "scales": TensorSpec(f"{name}_scale", (1 if last else 3,), "norm"),
        }

    def gpu_obstacle(self, hidden: int) -> str | None:
        if self.count == 4 and hidden in range(128, 7937, 128):
            return None
        return "the GPU's hyper-connections take four streams of 128 to 7,936 values, in 128s"
