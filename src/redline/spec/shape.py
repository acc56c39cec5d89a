"""A model's architecture as plain data: a list of layers, and the weights around them."""

import dataclasses
import re
from functools import cache, lru_cache
from typing import Literal

import msgspec

from redline.spec.attention.compressed import CompressedSpec
from redline.spec.attention.gated_delta_net import GatedDeltaNetSpec
from redline.spec.attention.gqa import GqaSpec
from redline.spec.attention.kda import KdaSpec
from redline.spec.attention.mla import MlaSpec
from redline.spec.attention.qsa import QsaSpec
from redline.spec.layers.blocks import HyperConnectionSpec, MlpSpec, MoeSpec, NormSpec
from redline.spec.layers.cache import CacheLayout, LayerCache, cache_layout
from redline.spec.layers.dspark import DSparkSpec
from redline.spec.layers.gated_residual import GatedResidualSpec
from redline.spec.layers.ngram import NgramSpec
from redline.spec.layers.weights import (
    QUANTIZED_ROLES,
    LinearSpec,
    MatrixSpec,
    Role,
    Shard,
    TensorSpec,
    Weights,
    leaves,
    matrix,
)
from redline.spec.parallel import RankInfo
from redline.spec.vision import VisionSpec
from redline.spec.weight_formats import FORMATS, FP8_FORMATS, WeightFormat

_NARROWEST_EMBEDDING = 8  # columns; kernels move a token's row 16 bytes at a time


class LayerSpec(msgspec.Struct, frozen=True):
    """One decoder layer. Every kind is listed, so that msgspec can decode a shape in a worker."""

    attention: GqaSpec | QsaSpec | GatedDeltaNetSpec | KdaSpec | MlaSpec | CompressedSpec
    mlp: MlpSpec | MoeSpec
    # The modules, named within the layer, whose declared format is not that of their group in
    # `ModelShape`. The first expert stands for all.
    own_formats: tuple[tuple[str, WeightFormat], ...] = ()
    ngram: NgramSpec | None = None  # its embedding is added to the residual before attention

    def shard(self, rank: RankInfo) -> "LayerSpec":
        attention, mlp = self.attention.shard(rank), self.mlp.shard(rank)
        return msgspec.structs.replace(self, attention=attention, mlp=mlp)

    def cache(self, dtype: str, drafts: int) -> LayerCache:
        cache = self.attention.cache(dtype, drafts)
        return cache._replace(ngram_tail=self.ngram.ring(drafts)) if self.ngram else cache


class ModuleNames(msgspec.Struct, frozen=True, kw_only=True):
    """What a family's checkpoints call the modules outside attention and the MLP."""

    body: str = "model"  # holds the embedding, the layers and the final norm
    embedding: str = "embed_tokens"
    head: str = "lm_head"
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    final_norm: str = "norm"
    skipped: tuple[str, ...] = ()  # prefixes of tensors that are not loaded, such as the MTP head's
    # Regular expressions with their replacements. In order, they turn the other names that
    # transformers may give a tensor into the published one.
    renames: tuple[tuple[str, str], ...] = ()
    # Tensors that transformers joins by rows: the end of its name, and that of each equal part's.
    joined: tuple[tuple[str, tuple[str, ...]], ...] = ()

    def published(self, name: str) -> str:
        """The published name for a stored tensor, or for a module if `name` ends with a dot."""
        if name.startswith(("model.", "lm_head.")):  # transformers has no other prefix
            for pattern, replacement in _compiled(self.renames):
                name = pattern.sub(replacement, name)
        return name

    def in_body(self, module: str) -> str:
        return f"{self.body}.{module}".lstrip(".")


class DraftSpec(msgspec.Struct, frozen=True, kw_only=True):
    """An MTP head: one more layer, whose input joins a hidden state and the token that followed."""

    layer: LayerSpec
    prefix: str  # all its tensors' names start with this, and the names below follow it
    layer_prefix: str = ""
    input_norms: tuple[str, str] = ("enorm", "hnorm")  # for the embedding, and the hidden state
    joint_norm: bool = False  # the hidden state's norm covers all its streams, not each alone
    joins: tuple[str, ...] = ("eh_proj",)  # one projection of both inputs, or one for each
    norm: str = "norm"
    has_attention_format: bool = False  # its dense weights are stored like the model's attention
    join_format: WeightFormat | None = None  # what the config declares, where it may be quantized
    # With this, the head is DSpark's drafter. It has several such layers, and one join and norm.
    dspark: DSparkSpec | None = None

    @property
    def layers(self) -> tuple[LayerSpec, ...]:
        return (self.layer,) * (len(self.dspark.target_layers) if self.dspark else 1)

    def passes(self, drafts: int) -> tuple[int, int]:
        """How often the head runs to make this many drafts, and a request's tokens in each pass."""
        return (min(drafts, 1), self.dspark.block_size) if self.dspark else (drafts, 1)


class ModelShape(msgspec.Struct, frozen=True, kw_only=True):
    """All that Redline knows about a model without its weights.

    A family builds it from config.json, `resolve` adds what the settings change, and the core sends
    it to the workers. `spec/sharding.py` turns it into one rank's share, which is a `ModelShape`
    too. A worker loads what the share's `weights()` lists, and the cost model sums the same list.
    """

    family: str  # the config's model_type
    architecture: str
    vocab: int
    hidden: int
    context: int  # the most positions that the model takes
    norm: NormSpec
    tied_head: bool
    layers: tuple[LayerSpec, ...]
    draft: DraftSpec | None = None
    hyper_connections: HyperConnectionSpec | GatedResidualSpec | None = None
    names: ModuleNames = ModuleNames()
    vision: VisionSpec | None = None  # `weights()` leaves it out, since it uses none of our kernels
    why_no_vision: str = "the model has no vision tower that Redline supports"

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    eos_ids: tuple[int, ...] = ()  # from config.json and generation_config.json

    # The formats that the configs declare for most of each group. They size a plan and fill a dummy
    # model. When real weights are loaded, each matrix's format is decided from its tensors.
    attention_format: WeightFormat = "bf16"
    mlp_format: WeightFormat = "bf16"  # also of shared experts
    expert_format: WeightFormat = "bf16"
    draft_format: WeightFormat = "bf16"  # the MTP head's layer
    head_format: WeightFormat = "bf16"
    gptq_v2: bool = False  # GPTQ's zero points are stored as they are, rather than less one
    declares_fp8_activations: bool = False  # for all of its FP8 matrices

    # These come from the settings.
    uses_draft_head: bool = False
    rounds_draft_head: bool = False  # see `has_draft_output` and `_round_layer`
    uses_vision: bool = False
    drafts: int = 0  # the most that a request verifies in one step
    dense_format: Literal["stored", "fp8"] = "stored"  # see `held_as`
    fp8_prompts: bool = False  # whether prompt tokens are quantized; see `Kernels.gemm`
    oea_baseline: int = 0  # see `Kernels.route`

    # These are set in a rank's share, whose `layers` are those of its pipeline stage.
    rank: RankInfo = RankInfo()
    first_layer: int = 0

    @property
    def loaded_draft(self) -> DraftSpec | None:
        return self.draft if self.uses_draft_head else None

    @property
    def dspark(self) -> DSparkSpec | None:
        """DSpark's drafter, if that is the head and it is used."""
        return self.loaded_draft.dspark if self.loaded_draft else None

    @property
    def has_draft_output(self) -> bool:
        """Whether drafts get their logits from a copy of the output head that is rounded to FP8.

        The MTP head reads all of it for each draft, and only the acceptance depends on its bits.
        DSpark reads it once for all its drafts, so a copy would not be worth its memory.
        """
        is_wide = self.held_as(self.head_format) == "bf16"
        return self.uses_draft_head and self.rounds_draft_head and is_wide and not self.dspark

    def with_rounded_draft_cache(self) -> "ModelShape":
        """The model with an MTP head that caches FP8, if it reads all its cache for each draft."""
        draft, replace = self.draft, msgspec.structs.replace
        if not draft or type(attention := draft.layer.attention) is not GqaSpec:
            return self
        layer = replace(draft.layer, attention=replace(attention, rounds_cache=True))
        return replace(self, draft=replace(draft, layer=layer))

    @property
    def loaded_vision(self) -> VisionSpec | None:
        return self.vision if self.uses_vision else None

    @property
    def loaded_layers(self) -> tuple[LayerSpec, ...]:
        """The layers, and then the MTP head's if it is used."""
        return self.layers + self.loaded_draft.layers if self.loaded_draft else self.layers

    @property
    def moe(self) -> MoeSpec | None:
        """The first MoE block. A model's MoE blocks all have the same sizes."""
        return next((x.mlp for x in self.loaded_layers if isinstance(x.mlp, MoeSpec)), None)

    @property
    def routes_by_token_id(self) -> bool:
        return any(isinstance(x.mlp, MoeSpec) and x.mlp.hashed_vocab for x in self.layers)

    @property
    def residual_width(self) -> int:
        return self.hidden * (self.hyper_connections.count if self.hyper_connections else 1)

    @property
    def draft_shape(self) -> "ModelShape":
        """The model as its MTP head sees it, which may be without the residual's streams."""
        streams = self.hyper_connections
        if isinstance(streams, HyperConnectionSpec) and streams.averaged_end:
            return msgspec.structs.replace(self, hyper_connections=None)
        return self

    @property
    def hidden_width(self) -> int:
        """The width of the hidden states that the output head and the MTP head take."""
        return 2 * self.hidden if self.dspark else self.draft_shape.residual_width

    @property
    def table_bytes(self) -> int:
        """The size of the n-gram tables, which stay in host memory and count as no weights."""
        return sum(layer.ngram.table_bytes for layer in self.layers if layer.ngram)

    @property
    def unread_prefixes(self) -> tuple[str, ...]:
        """The prefixes of the checkpoint's tensors that are skipped on purpose."""
        read = self.loaded_draft.prefix if self.loaded_draft else ""
        return tuple(prefix for prefix in self.names.skipped if not read.startswith(prefix))

    @property
    def gpu_obstacle(self) -> str | None:
        """Why the GPU's kernels cannot run this model."""
        chunk_bytes, streams = self.cache_layout("fp8_e4m3").chunk_bytes, self.hyper_connections
        found = [layer.attention.gpu_obstacle(chunk_bytes) for layer in self.loaded_layers]
        found += [layer.ngram.gpu_obstacle() for layer in self.layers if layer.ngram]
        found.append(streams.gpu_obstacle(self.hidden) if streams else None)
        found.append(self.dspark.gpu_obstacle() if self.dspark else None)
        return next(filter(None, found), None)

    def cache_layout(self, dtype: str) -> CacheLayout:
        """The layout has an entry for each of `loaded_layers`."""
        return _cache_layout(self.loaded_layers, dtype, self.drafts)

    @property
    def declared_formats(self) -> set[WeightFormat]:
        """Every format that the configs declare, outside the MTP head."""
        groups = {self.attention_format, self.mlp_format, self.expert_format, self.head_format}
        return groups | {format for layer in self.layers for _, format in layer.own_formats}

    def with_format(self, format: WeightFormat) -> "ModelShape":
        """The same model, with all its layers declared in one format."""
        replace = msgspec.structs.replace
        layers = tuple(replace(layer, own_formats=()) for layer in self.layers)
        groups = dict.fromkeys(("attention_format", "mlp_format", "expert_format"), format)
        return replace(
            self, layers=layers, declares_fp8_activations=format in FP8_FORMATS, **groups
        )

    def declared_format(self, spec: MatrixSpec, in_draft: bool = False) -> WeightFormat:
        if spec.own_format:
            return spec.own_format
        if (role := spec.role) not in QUANTIZED_ROLES:
            return self.head_format if role in ("head", "draft_head") else "bf16"
        if in_draft and self.draft:
            as_attention = self.draft.has_attention_format and role != "experts"
            return self.attention_format if as_attention else self.draft_format
        dense = self.attention_format if role == "attention" else self.mlp_format
        return self.expert_format if role == "experts" else dense

    def held_as(
        self, stored: WeightFormat, role: Role = "head", rounded: bool = False
    ) -> WeightFormat:
        """A matrix's format in memory. `--dense-format fp8` rounds the large dense ones."""
        rounded |= self.dense_format == "fp8" and role in ("attention", "mlp", "head")
        rounded |= role == "draft_head"
        return "fp8" if rounded and stored in ("fp32", "bf16") else stored

    def weights(self) -> Weights:
        """Everything to load, in order.

        The output head comes early, because repacking it needs the most spare memory.
        """
        numbered = enumerate(self.layers, self.first_layer)
        prefixes = ((self.names.in_body(f"layers.{number}."), layer) for number, layer in numbered)
        layers: Weights = {prefix: self.layer_weights(layer, prefix) for prefix, layer in prefixes}
        return self.outer_weights() | {"layers": layers, "draft": self.draft_weights()}

    def layer_weights(self, layer: LayerSpec, prefix: str = "") -> Weights:
        weights: Weights = {
            "before_attention": self._connection(prefix, self.names.attention_norm, "hc_attn"),
            "attention": layer.attention.weights(prefix + layer.attention.module),
            "before_mlp": self._connection(prefix, self.names.mlp_norm, "hc_ffn"),
            "mlp": layer.mlp.weights(prefix + layer.mlp.module),
        }
        if layer.ngram:
            weights["ngram"] = layer.ngram.weights(f"{prefix}ple")
        own = {prefix + module: format for module, format in layer.own_formats}
        for leaf in leaves(weights) if own else ():
            if isinstance(leaf, LinearSpec):
                leaf.matrices = tuple(
                    dataclasses.replace(spec, own_format=own.get(spec.modules[0]))
                    for spec in leaf.matrices
                )
        return weights

    def outer_weights(self) -> Weights:
        """The embedding, the final norm and the output head, as far as this rank has them."""
        names, part = self.names, self.rank.attention
        embedding, own = names.in_body(names.embedding), part.of(self.hidden)
        if self.rank.stage and not self.loaded_draft:
            own = range(_NARROWEST_EMBEDDING)  # a later stage embeds only to record the token ids
        table = TensorSpec(f"{embedding}.weight", (self.vocab, self.hidden), "embedding")
        weights: Weights = {"embedding": table.sharded(own, axis=1)}
        if self.rank.is_last_stage:
            head = matrix(
                embedding if self.tied_head else names.head, self.vocab, self.hidden, "head"
            )
            rows = part.covering(self.vocab, self.held_as("bf16"))
            weights["head"] = LinearSpec(head.sharded(rows))
            if self.has_draft_output:
                copy = dataclasses.replace(head, role="draft_head")
                weights["draft_head"] = LinearSpec(copy.sharded(part.covering(self.vocab, "fp8")))
            weights["end"] = self._connection(names.in_body(""), names.final_norm, "hc_head")
        elif not self.hyper_connections:  # the next stage's first norm adds this one's last output
            following = names.in_body(f"layers.{self.first_layer + len(self.layers)}.")
            weights["end"] = self._connection(following, names.attention_norm, "")
        return weights

    def draft_weights(self) -> Weights:
        if not (draft := self.loaded_draft):
            return {}
        if draft.dspark:
            return self._dspark_weights(draft, draft.dspark)
        prefix, hidden = draft.prefix, self.hidden
        role: Role = "attention" if draft.has_attention_format else "plain"
        columns = 2 * hidden // len(draft.joins)
        joins = {j: matrix(prefix + j, hidden, columns, role) for j in draft.joins}
        widths = hidden, self.residual_width if draft.joint_norm else hidden
        norms = zip(draft.input_norms, widths, strict=True)
        layer = self.draft_shape.layer_weights(draft.layer, prefix + draft.layer_prefix)
        if self.rounds_draft_head:
            _round_layer(layer)
        return {
            "norms": {name: self.norm.gain(prefix + name, width) for name, width in norms},
            "joins": {
                name: LinearSpec(dataclasses.replace(spec, own_format=draft.join_format))
                for name, spec in joins.items()
            },
            "layers": {"0": layer},
            "end": self.draft_shape._connection(prefix, draft.norm, "hc_head"),
        }

    def _dspark_weights(self, draft: DraftSpec, dspark: DSparkSpec) -> Weights:
        first, *_ = stages = [f"{draft.prefix}{number}." for number in range(len(draft.layers))]
        join = matrix(draft.prefix + draft.joins[0], self.hidden, len(stages) * self.hidden)
        return {
            "norms": {"main": self.norm.gain(f"{first}main_norm", self.hidden)},
            "joins": {"main": LinearSpec(dataclasses.replace(join, own_format=draft.join_format))},
            "layers": {stage: self.layer_weights(draft.layer, stage) for stage in stages},
            "end": self._connection(stages[-1], draft.norm, "hc_head"),
            "bigrams": dspark.bigram_weights(f"{stages[-1]}markov_head", self.vocab),
        }

    def _connection(self, prefix: str, norm: str, mixer: str) -> Weights:
        """What reads a block's input from the residual: a norm, maybe after a hyper-connection."""
        streams, last = self.hyper_connections, mixer == "hc_head"
        if isinstance(streams, GatedResidualSpec):  # it has its norm within
            return streams.weights(prefix + norm, self.hidden, self.norm, last=last)
        weights: Weights = {"gain": self.norm.gain(prefix + norm, self.hidden)}
        if streams:
            weights |= streams.weights(prefix + mixer, self.hidden, last=last)
        return weights


def _round_layer(layer: Weights) -> None:
    """Has an MTP head's large matrices held in FP8, where this rank has whole blocks of scales."""
    block = FORMATS["fp8"].block_rows

    def is_able(spec: MatrixSpec) -> bool:
        shard = spec.shard or Shard(range(1), (range(spec.rows),), range(spec.columns))
        edges = (edge for run in (*shard.rows, shard.columns) for edge in (run.start, run.stop))
        return spec.role in QUANTIZED_ROLES and not any(edge % block for edge in edges)

    for leaf in leaves(layer):
        if isinstance(leaf, LinearSpec) and not leaf.groups and all(map(is_able, leaf.matrices)):
            leaf.matrices = tuple(dataclasses.replace(m, rounded=True) for m in leaf.matrices)


@cache
def _compiled(renames: tuple[tuple[str, str], ...]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in renames]


@lru_cache(maxsize=256)  # a plan asks for the same shares many times
def _cache_layout(layers: tuple[LayerSpec, ...], dtype: str, drafts: int) -> CacheLayout:
    return cache_layout([layer.cache(dtype, drafts) for layer in layers])
