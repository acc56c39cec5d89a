"""Grouped-query attention (GQA) over the whole context."""

from collections.abc import Iterator

from redline.spec.attention.base import AttentionSpec, Costs, StepLoad
from redline.spec.layers.cache import ITEM_BYTES, LayerCache
from redline.spec.layers.rope import RopeSpec
from redline.spec.layers.weights import KvScales, LinearSpec, Weights, matrix
from redline.spec.step import PAGE_TOKENS


class GqaSpec(AttentionSpec, frozen=True, kw_only=True):
    """With more ranks than KV heads, each KV head is copied to several ranks."""

    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec  # rotates the start of each head
    head_norms: bool = False  # each query and key head is RMS-normed before rope
    gated: bool = False  # each query head is followed by a gate for its result
    rounds_cache: bool = False  # see `is_rounded`

    @property
    def own_kv_heads(self) -> int:
        return len(self.rank.attention.of(self.kv_heads))

    def weights(self, name: str) -> Weights:
        dim, keys = self.head_dim, (self.kv_heads, self.head_dim)
        heads = {"q": (self.heads, (1 + self.gated) * dim), "k": keys, "v": keys}
        qkv = (
            matrix(f"{name}.{kind}_proj", count * width, self.hidden).sharded(
                self.rank.attention.of(count, width)
            )
            for kind, (count, width) in heads.items()
        )
        norms = ("q_norm", "k_norm") if self.head_norms else ()
        return {
            "qkv": LinearSpec(*qkv),
            "out": self._output_projection(f"{name}.o_proj", self.heads, dim),
            "norms": {norm: self.norm.gain(f"{name}.{norm}", dim) for norm in norms},
            "rotations": self.rope,
            "kv_scales": KvScales(name),
        }

    def cache(self, dtype: str, drafts: int) -> LayerCache:
        plane = PAGE_TOKENS * self._key_bytes(dtype)
        return LayerCache(planes=(2 * plane,) if self.is_rounded(dtype) else (plane, plane))

    def is_rounded(self, dtype: str) -> bool:
        """Whether the layer caches FP8 where the others cache bf16, which only a GPU can.

        A page's keys and values then share one plane.
        """
        return self.rounds_cache and ITEM_BYTES[dtype] == 2

    def costs(self, load: StepLoad) -> Costs:
        requests, tokens, context, dtype = load
        pairs = requests * tokens * (context - (tokens - 1) / 2)  # of a query and a key
        read = 2 * requests * context * self._key_bytes(dtype)
        return {"attention": (read, 4 * pairs * self.own_heads * self.head_dim)}

    def workspace_bytes(self) -> int:
        return 8 * (self.own_heads + self.own_kv_heads) * self.head_dim

    def sharding_problems(self) -> Iterator[str]:
        yield from super().sharding_problems()
        heads, ranks = self.kv_heads, self.rank.attention.parts
        if heads % ranks and ranks % heads:
            yield f"its {heads} key heads can be neither split nor copied over {ranks} ranks"

    def _key_bytes(self, dtype: str) -> int:
        return (
            self.own_kv_heads * self.head_dim * (1 if self.is_rounded(dtype) else ITEM_BYTES[dtype])
        )
