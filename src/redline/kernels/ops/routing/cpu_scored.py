"""Routing by each expert's own score, on the CPU."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.jit.compiler import Floats, Ints, at, given, kernel, subroutine
from redline.kernels.jit.threads import ThreadTeam
from redline.kernels.layer_weights import ScoredRouter
from redline.kernels.ops.routing.cpu import Routing, route


class _Scores(NamedTuple):
    out: Floats
    logits: Floats
    experts: int
    sigmoid: int
    bias: Floats
    # With ids, `out` gets their weights. Without, it gets every expert's score plus its bias.
    ids: Ints
    k: int
    renormalize: int
    scale: float


@subroutine
def _score(logit: float, sigmoid: int) -> float:
    x = np.float64(logit)
    if sigmoid:
        return 1 / (1 + math.exp(-x))
    return math.sqrt(max(x, 0.0) + math.log1p(math.exp(-abs(x))))


@kernel(_Scores)
def score_kernel(jobs: Any, token: int, scratch: Any) -> None:
    job = jobs[0]
    logits = at(job.logits, token * job.experts)
    if not given(job.ids):
        for e in range(job.experts):
            job.out[token * job.experts + e] = _score(logits[e], job.sigmoid) + job.bias[e]
        return
    ids, weights, mass = at(job.ids, token * job.k), at(job.out, token * job.k), 1e-20
    for i in range(job.k):
        weights[i] = _score(logits[ids[i]], job.sigmoid) if ids[i] >= 0 else 0
        mass += weights[i]
    for i in range(job.k):
        weights[i] *= job.scale / mass if job.renormalize else job.scale


def route_scored(
    team: ThreadTeam, logits: Tensor, router: ScoredRouter, batch: Batch, baseline: int
) -> Routing:
    tokens, experts = logits.shape

    def scores(width: int, ids: Tensor | None) -> Tensor:
        out = torch.empty(tokens, width, dtype=torch.float32)
        sigmoid, rule = router.scoring == "sigmoid", (router.k, router.renormalize, router.scale)
        job = _Scores(out, logits, experts, sigmoid, router.bias, ids, *rule)
        team.run(score_kernel, job, tokens)
        return out

    if router.table is None:
        ids = route(team, scores(experts, None), router.k, True, baseline).ids
    else:
        # `embed` has recorded each token. An id outside the vocabulary may be clipped here, because
        # `embed` has made its activations NaN.
        token_ids = batch.tables.history.numpy().ravel()[batch.slots.numpy()]
        ids = torch.from_numpy(router.table.numpy().take(token_ids, axis=0, mode="clip"))
    return Routing(ids, scores(router.k, ids))
