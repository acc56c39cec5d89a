"""Qwen3.8-Flash-Next and Qwen4 MoE. `vision.py` reads the vision tower's config.

They have Qwen3.5 MoE's layers, with a residual of several streams, sparse attention, and a table of
n-gram embeddings.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import asdict, replace

from redline.spec.attention.gqa import GqaSpec
from redline.spec.attention.qsa import QsaSpec
from redline.spec.attention.sparse import IndexerSpec
from redline.spec.errors import CheckpointError
from redline.spec.families.qwen3_5_moe import Qwen35Moe
from redline.spec.families.values import Count, Size, required
from redline.spec.layers.blocks import MoeSpec
from redline.spec.layers.gated_residual import GatedResidualSpec
from redline.spec.layers.ngram import NgramSpec, row_width
from redline.spec.shape import LayerSpec
from redline.spec.step import PAGE_TOKENS

_Small = Annotated[int, msgspec.Meta(ge=1, le=16)]
_Several = Annotated[int, msgspec.Meta(ge=2, le=16)]
_LayerType = Literal[
    "linear_attention", "full_attention", "qwen_sparse_attention", "indexed_attention"
]
_MOST_NGRAM_HEADS = 256  # in all layers; each needs a search for a prime
_MIXER = "hyper_connection_mixer"


class _Mtp(msgspec.Struct):
    layer_types: list[str] = []
    mtp_use_hidden_state_from_layer: int | None = None


class Qwen4Exp(Qwen35Moe, kw_only=True):
    architectures = "Qwen4ExpForConditionalGeneration", "Qwen4ExpForCausalLM"
    partial_rope = 1.0

    layer_types: list[_LayerType] | None = None  # type: ignore[assignment]
    output_gate_type: Literal["swish", "silu", "sigmoid"] | None = None  # type: ignore[assignment]
    norm_topk_prob: bool = True
    hc_count: _Several = 4
    hc_lowrank: Size = 320

    indexer_n_heads: Size | None = None
    indexer_kv_heads: Literal[1] | None = None
    indexer_head_dim: Size | None = None
    indexer_budget: Size | None = None
    indexer_compress_ratio: Size | None = None

    ple_layer_ids: list[Size] | None = None  # these count from one
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: _Small = 4
    ple_embedding_dtype: str | None = None
    ngram_size: _Several = 3
    heads_per_ngram: Size = 8
    ngram_vocab_size_base: Size = 20_000_000
    make_ngram_vocab_size_divisible_by: Size = 128
    eos_token_id: Count | list[Count] | None = None

    mtp: _Mtp | None = None

    def mlp(self) -> MoeSpec:
        return replace(super().mlp(), renormalize=self.norm_topk_prob)

    def gqa(self, *, scale: float | None = None, **options: Any) -> GqaSpec:
        dense = super().gqa(scale=scale, **options)
        heads, dim, budget, block = (
            required(getattr(self, f"indexer_{key}"), f"indexer_{key}")
            for key in ("n_heads", "head_dim", "budget", "compress_ratio")
        )
        if PAGE_TOKENS % block or budget % block:
            raise CheckpointError(
                f"indexer_compress_ratio {block} must divide indexer_budget and {PAGE_TOKENS}"
            )
        if not dense.rope.dims <= dim <= 2 * dense.head_dim:
            raise CheckpointError(
                f"indexer_head_dim {dim} must be from the {dense.rope.dims} rotated dimensions to "
                "twice head_dim"
            )
        indexer = IndexerSpec(heads, dim, budget // block)
        return QsaSpec(**asdict(dense), indexer=indexer, block=block)

    def layer(self, number: int) -> LayerSpec:
        layer = super().layer(number)
        if self._is_linear(number) and self.output_gate_type == "sigmoid":
            layer = replace(layer, attention=replace(layer.attention, sigmoid_gate=True))
        ids = sorted(set(self.ple_layer_ids or ()))
        if number + 1 not in ids:
            return layer
        return replace(layer, ngram=self._ngram(ids.index(number + 1)))

    def shape_fields(self) -> dict[str, Any]:
        if max(self.ple_layer_ids or [0]) > self.num_hidden_layers:
            raise CheckpointError(f"ple_layer_ids must be from 1 to {self.num_hidden_layers}")
        fields, mtp = super().shape_fields(), self.mtp or _Mtp()
        names, draft = fields["names"], fields["draft"]
        mixer = rf"^model\.(language_model\.)*(?={_MIXER}\.)", f"{self.body}."
        if "linear_attention" in mtp.layer_types or mtp.mtp_use_hidden_state_from_layer is not None:
            draft = None
        return {
            "hyper_connections": GatedResidualSpec(self.hc_count, self.hc_lowrank),
            "names": replace(
                names,
                attention_norm="attn_hyper_connection",
                mlp_norm="mlp_hyper_connection",
                final_norm=_MIXER,
                renames=(*names.renames, mixer),
            ),
            "draft": draft
            and replace(draft, joins=("fc_embedding", "fc_hidden"), norm=_MIXER, joint_norm=True),
        }

    def _ngram(self, index: int) -> NgramSpec:
        heads = (self.ngram_size - 1) * self.heads_per_ngram
        width = self.ple_embed_dim or self.hidden_size
        if width % heads:
            raise CheckpointError(f"the {heads} n-gram heads do not divide ple_embed_dim {width}")
        if (index + 1) * heads > _MOST_NGRAM_HEADS:
            raise CheckpointError(f"the layers have more than {_MOST_NGRAM_HEADS} n-gram heads")
        # A row of the convolution's ring must fit in the smallest page of keys, of one FP8 head.
        room = PAGE_TOKENS * self.gqa().head_dim // 4
        if row_width(self.hidden_size, self.hc_count) > room:
            raise CheckpointError("with ple_layer_ids, hidden_size must be under 16 times head_dim")
        eos = self.eos_token_id
        return NgramSpec(
            hidden=self.hidden_size,
            streams=self.hc_count,
            norm=self.norm,
            vocab=self.vocab_size,
            order=self.ngram_size,
            heads_per_order=self.heads_per_ngram,
            width=width,
            least_rows=self.ngram_vocab_size_base,
            skipped_primes=index * heads,
            row_multiple=self.make_ngram_vocab_size_divisible_by,
            conv_width=self.ple_conv_kernel_size,
            eos=required(next(iter(eos), None) if isinstance(eos, list) else eos, "eos_token_id"),
            item_bytes=1 if self.ple_embedding_dtype == "float8_e4m3fn" else 2,
        )


class Qwen4ExpText(Qwen4Exp):
    architectures = Qwen4Exp.architectures[::-1]
    body = "model"


class Qwen4Moe(Qwen4Exp, kw_only=True):
    """It has the same maths, with defaults for the indexer and a newer key for the MTP head."""

    architectures = "Qwen4MoeForConditionalGeneration", "Qwen4MoeForCausalLM"

    indexer_n_heads: Size = 4
    indexer_head_dim: Size = 256
    indexer_budget: Size = 2048
    indexer_compress_ratio: Size = 4
    num_mtp_layers: int | None = None

    def __post_init__(self) -> None:
        if self.num_mtp_layers is not None:
            self.mtp_num_hidden_layers = self.num_mtp_layers


class Qwen4MoeText(Qwen4Moe):
    architectures = Qwen4Moe.architectures[::-1]
    body = "model"
