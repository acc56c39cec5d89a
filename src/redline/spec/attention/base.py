"""What every attention kind must say about itself."""

from collections.abc import Iterator
from typing import NamedTuple

from redline.spec.layers.blocks import BlockSpec, NormSpec, uneven
from redline.spec.layers.cache import LayerCache
from redline.spec.layers.weights import LinearSpec, matrix

# The bytes read and the FLOPs, by the operation's name.
Costs = dict[str, tuple[float, float]]


class StepLoad(NamedTuple):
    """A step in which each of `requests` adds `tokens`, and then has `context` tokens in all."""

    requests: int
    tokens: int
    context: int
    cache_dtype: str = "bf16"


class AttentionSpec(BlockSpec, frozen=True, kw_only=True):
    """Describes one layer's attention. Heads are divided among the ranks of an attention group.

    A new kind subclasses this, and is added to `LayerSpec.attention` in `spec/shape.py`.
    """

    module: str = "self_attn"
    heads: int
    norm: NormSpec

    @property
    def own_heads(self) -> int:
        return len(self.rank.attention.of(self.heads))

    @property
    def needs_previous_layer(self) -> bool:
        """Whether it reuses an earlier layer's result, so that it cannot start a pipeline stage."""
        return False

    @property
    def needs_whole_batch(self) -> bool:
        """False if its GPU kernels walk no work list, and a batch may be cut at any token."""
        return True

    def cache(self, dtype: str, drafts: int) -> LayerCache:
        """What it caches, when a request verifies up to `drafts` tokens in a step."""
        raise NotImplementedError

    def costs(self, load: StepLoad) -> Costs:
        """The least work of a step. GEMMs are left out: they are counted from `weights`."""
        raise NotImplementedError

    def sharding_problems(self) -> Iterator[str]:
        yield from uneven(self.heads, "attention heads", self.rank.attention.parts)

    def gpu_obstacle(self, chunk_bytes: int) -> str | None:
        """Why the GPU's kernels cannot run it. `chunk_bytes` is that of the model's FP8 cache."""
        return None

    def _output_projection(self, module: str, parts: int, width: int) -> LinearSpec:
        """A rank takes the columns of its own heads, so its result is one term of a sum."""
        own = self.rank.attention.of(parts, width)
        return LinearSpec(matrix(module, self.hidden, parts * width).sharded(columns=own))
