"""The mixture-of-experts (MoE) block."""

import dataclasses

from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, has_prompt_range
from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import MoeWeights, ScoredRouter, SharedExpert
from redline.layers.loader import Loaded
from redline.spec.layers.blocks import MoeSpec


class Moe:
    """Routes every token, and runs this rank's slice of the experts that it holds.

    `MoeSpec` describes the variants, and `Kernels.route` explains `oea_baseline`.
    """

    def __init__(self, spec: MoeSpec, weights: Loaded, kernels: Kernels, oea_baseline: int) -> None:
        kernels.prepare("moe")
        self._spec, self._kernels, self._oea_baseline = spec, kernels, oea_baseline
        self._router = weights["router"]
        self._routed = weights["up"].packs[0], weights["down"].packs[0]
        self._shared = self._scored = self._fused = None
        if shared := weights.get("shared"):
            self._shared = shared["up"].packs[0], shared["down"].packs[0]
        held = spec.rank.experts.of(spec.experts)
        self._held = held if len(held) < spec.experts else None
        if spec.scoring != "softmax":
            kernels.prepare("scored_routing")
            choice = weights.get("bias"), weights.get("table")
            self._scored = ScoredRouter(
                spec.top_k, spec.scoring, spec.renormalize, spec.scale, *choice
            )
        elif self._shared:
            kernels.prepare("sigmoid_gate")
        if not (self._held or oea_baseline) and len(self._router.packs) == 1:
            packs = self._router.packs[0], self._routed, self._shared
            self._fused = MoeWeights(*packs, spec.top_k, spec.renormalize, self._scored)

    def __call__(self, x: Tensor, batch: Batch) -> BlockOutput:
        kernels, spec, count = self._kernels, self._spec, batch.count
        if self._fused and (output := kernels.moe_single_token(x, self._fused, count, batch)):
            return output
        if len(self._router.packs) == 1:
            logits = kernels.router_logits(x, self._router.packs[0], count)
        else:  # the shared expert's gate has another format than the router
            logits = self._router(x, count, fp32=True)
        scores, gate = logits[:, : spec.experts], logits[:, spec.experts :]
        if has_prompt_range(count) and not all(pack.takes_fp8 for pack in self._routed):
            batch = dataclasses.replace(batch, count=count[:1])
        baseline = self._oea_baseline if batch.decoding else 0
        if self._scored:
            routing = kernels.route_scored(logits, self._scored, batch, baseline, self._held)
        else:
            routing = kernels.route(
                scores, spec.top_k, spec.renormalize, batch.count, baseline, self._held
            )
        if self._shared is None:
            return kernels.experts(x, *self._routed, routing)
        shared = SharedExpert(*self._shared, None if self._scored else gate)
        return kernels.shared_experts(x, *self._routed, routing, shared, count)
