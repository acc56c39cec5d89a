from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import MoeWeights, ScoredRouter, SharedExpert
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.layers.mlp import PROJECTIONS, load_mlp
from redline.spec.shape import ModelShape
from redline.spec.weights import MatrixSpec, Stack, TensorSpec


def load_router(
    loader: Loader, tensor: str, shape: ModelShape, *, hashed: bool = False
) -> ScoredRouter:
    """`tensor` is the experts' bias or, if `hashed`, each token's experts."""
    loader.require("scored_routing")
    k = shape.experts_per_token
    router = ScoredRouter(k, shape.scoring, shape.renormalize_routing, shape.routing_scale)
    if hashed:
        table = TensorSpec(tensor, (shape.vocab, k), "ids", bound=shape.experts)
        return router._replace(table=loader.tensor(table))
    return router._replace(bias=loader.tensor(TensorSpec(tensor, (shape.experts,), "bias")))


class Moe:
    """A router and its experts, each down(silu(gate x) * up x).

    Experts are stored singly, as `experts.E.gate_proj` and so on, or as the two tensors
    `stacked`: gate above up, and down. `router` and `stacked` are relative to `name`.

    Where the shape has a shared expert, every token gets that too. The router is a softmax, and
    then the shared expert has a sigmoid gate; or it is `scored`, and then the expert has none.

    Every rank routes every token, and runs its slice of those experts that it holds.
    """

    def __init__(
        self,
        loader: Loader,
        name: str,
        shape: ModelShape,
        *,
        router: str,
        stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
        scored: ScoredRouter | None = None,
        names: tuple[str, str, str] = PROJECTIONS,
    ) -> None:
        def spec(projection: str, rows: int, columns: int, stack: Stack) -> MatrixSpec:
            modules = tuple(f"{name}.experts.{e}.{projection}" for e in range(shape.experts))
            return MatrixSpec(modules, rows, columns, "experts", stack)

        loader.require("moe")
        hidden, width, limit = shape.hidden, shape.expert_width, shape.swiglu_limit
        place = loader.ranks.place
        held, own = place.experts.of(shape.experts), place.expert_slice.of(width)
        self._held = held if len(held) < shape.experts else None
        gate_up, down = (f"{name}.{tensor}" for tensor in stacked)
        logits = {f"{name}.{router}": shape.experts}
        self._shared = None
        if shape.shared_width:
            if scored is None:
                loader.require("sigmoid_gate")
                logits[f"{name}.shared_expert_gate"] = 1
            shared = f"{name}.shared_experts" if scored else f"{name}.shared_expert"
            self._shared = load_mlp(loader, shared, hidden, shape.shared_width, names, limit)
        self._scored = scored
        self._router = Linear(loader, logits, hidden, "router")
        self._experts = shape.experts
        (self._up,) = loader.pack(
            spec(names[0], width, hidden, Stack(gate_up, part=0, parts=2)).sharded(
                own, experts=held
            ),
            spec(names[1], width, hidden, Stack(gate_up, part=1, parts=2)).sharded(
                own, experts=held
            ),
            gated=True,
            limit=limit,
        )
        (self._down,) = loader.pack(
            spec(names[2], hidden, width, Stack(down)).sharded(columns=own, experts=held)
        )
        self._chosen = shape.experts_per_token
        self._renormalize = shape.renormalize_routing
        self._oea_baseline = shape.oea_baseline
        self._whole = None
        if not (scored or self._held or shape.oea_baseline) and self._router.whole is not None:
            weights = self._router.whole, (self._up, self._down), self._shared
            self._whole = MoeWeights(*weights, self._chosen, self._renormalize)

    def __call__(self, kernels: Kernels, x: Tensor, batch: Batch) -> BlockOutput:
        if self._whole and (branch := kernels.moe_single_token(x, self._whole, batch.count)):
            return branch
        logits, count = self._router(kernels, x, batch.count, fp32=True), batch.count
        scores, gate = logits[:, : self._experts], logits[:, self._experts :]
        baseline = self._oea_baseline if batch.decoding else 0
        if self._scored:
            routing = kernels.route_scored(logits, self._scored, batch, baseline, self._held)
        else:
            routing = kernels.route(
                scores, self._chosen, self._renormalize, count, baseline, self._held
            )
        if self._shared is None:
            return kernels.experts(x, self._up, self._down, routing)
        shared = SharedExpert(*self._shared, None if self._scored else gate)
        return kernels.shared_experts(x, self._up, self._down, routing, shared, count)
