from torch import Tensor

from redline.checkpoint.wanted import MatrixSpec, Stack
from redline.kernels.batch import Batch, Branch, SharedExpert
from redline.kernels.interface import Kernels
from redline.layers.linear import Linear
from redline.layers.loader import Loader
from redline.layers.mlp import load_mlp
from redline.spec.shape import ModelShape


class Experts:
    """A softmax router and its experts, each down(silu(gate x) * up x).

    Experts are stored singly, as `experts.E.gate_proj` and so on, or as the two tensors
    `stacked`: gate above up, and down. `router` and `stacked` are relative to `name`.

    Where the shape has a shared expert, every token gets that too, times a sigmoid gate.
    """

    def __init__(
        self,
        loader: Loader,
        name: str,
        shape: ModelShape,
        *,
        router: str,
        stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
    ) -> None:
        def spec(projection: str, rows: int, columns: int, stack: Stack) -> MatrixSpec:
            modules = tuple(f"{name}.experts.{e}.{projection}" for e in range(shape.experts))
            return MatrixSpec(modules, rows, columns, "experts", stack)

        hidden, width = shape.hidden, shape.expert_width
        gate_up, down = (f"{name}.{tensor}" for tensor in stacked)
        logits = {f"{name}.{router}": shape.experts}
        self._shared = None
        if shape.shared_width:
            logits[f"{name}.shared_expert_gate"] = 1
            self._shared = load_mlp(loader, f"{name}.shared_expert", hidden, shape.shared_width)
        self._router = Linear(loader, logits, hidden, "router")
        self._experts = shape.experts
        (self._up,) = loader.pack(
            spec("gate_proj", width, hidden, Stack(gate_up, part=0, parts=2)),
            spec("up_proj", width, hidden, Stack(gate_up, part=1, parts=2)),
            gated=True,
        )
        (self._down,) = loader.pack(spec("down_proj", hidden, width, Stack(down)))
        self._chosen = shape.experts_per_token
        self._renormalize = shape.renormalize_routing
        self._oea_baseline = shape.oea_baseline

    def __call__(self, kernels: Kernels, x: Tensor, batch: Batch) -> Branch:
        logits, count = self._router(kernels, x, batch.count, fp32=True), batch.count
        scores, gate = logits[:, : self._experts], logits[:, self._experts :]
        baseline = self._oea_baseline if batch.decoding else 0
        routing = kernels.route(scores, self._chosen, self._renormalize, count, baseline)
        if self._shared is None:
            return kernels.experts(x, self._up, self._down, routing)
        shared = SharedExpert(*self._shared, gate)
        return kernels.shared_experts(x, self._up, self._down, routing, shared, count)
