"""The small weights and constants that layers pass to kernels. Unpacked weights are fp32."""

from typing import Any, NamedTuple

from torch import Tensor

from redline.spec.attention.gated_delta_net import DeltaShape
from redline.spec.layers.blocks import HyperConnectionSpec, Scoring

INDEX_KEY_EPS = 1e-6  # for the layer norm of GLM's index keys, whatever the config says


class Rope(NamedTuple):
    """Each query and key head is RMS-normed, if there are `norms`, and then rotated by halves."""

    rotations: Tensor  # [positions, dims]: cosines, then sines, for a head's first dims
    norms: tuple[Tensor, Tensor] | None  # [head dim] gains, for queries and for keys
    eps: float
    gated: bool = False  # a gate follows each query head; its sigmoid scales the head's result


class DeltaWeights(NamedTuple):
    """What a gated delta-net layer has besides its GEMMs."""

    shape: DeltaShape
    conv: Tensor  # [channels, 1, width], the newest input last
    log_rates: Tensor  # [value heads] the checkpoint's A_log
    rate_biases: Tensor  # [decays] the checkpoint's dt_bias
    gain: Tensor  # [value dim]
    eps: float
    sigmoid_gate: bool = False  # the output is multiplied by sigmoid(z), instead of silu(z)
    max_decay: float = 0.0  # with `shape.channel_decay`; see `KdaSpec`


class LatentNorms(NamedTuple):
    """The norms that `Kernels.store_latents` applies."""

    query_gain: Tensor
    row_gain: Tensor  # the norm covers only the first len(row_gain) values of a KV row
    eps: float
    key_gain: Tensor | None = None  # the index key has a layer norm
    key_bias: Tensor | None = None
    key_eps: float = INDEX_KEY_EPS


class Compression(NamedTuple):
    """What a compressor has besides its GEMMs."""

    offsets: Tensor  # [ratio, values] added to the logits, by a token's index within its block
    gain: Tensor
    eps: float
    # With a bias, each token's values get a layer norm, instead of the entry getting an RMS norm.
    bias: Tensor | None = None


class ScoredRouter(NamedTuple):
    """A router that scores each expert on its own, such as by a sigmoid, and takes no softmax.

    Experts are chosen by score plus `bias`, or looked up by token id in `table`.
    """

    k: int
    scoring: Scoring
    renormalize: bool
    scale: float
    bias: Tensor | None = None
    table: Tensor | None = None  # int32 [vocab, k]


class MoeWeights(NamedTuple):
    """A router and its experts, all packed. Each pair is (gate with up, down)."""

    router: Any  # in a softmax router, the logit of a shared expert's gate follows the experts'
    routed: tuple[Any, Any]
    shared: tuple[Any, Any] | None
    k: int
    renormalize: bool
    scored: ScoredRouter | None = None  # None for a softmax


class SharedExpert(NamedTuple):
    """The expert that every token gets, weighted by the sigmoid of the token's logit."""

    up: Any  # packed, and gated
    down: Any
    logits: Tensor | None  # fp32 [tokens, 1]; without them the weight is one


class HyperConnectionWeights(NamedTuple):
    """One hyper-connection over n streams, and the norm that follows it.

    It computes n logits for reading the streams, n for writing them, and n * n for mixing them.
    The connection at a model's end has only the first n.
    """

    shape: HyperConnectionSpec
    projection: Tensor  # [logits, n * hidden]
    offsets: Tensor  # [logits]
    scales: Tensor  # one for each kind of logit: read, write and mix
    gain: Tensor
    norm_eps: float
