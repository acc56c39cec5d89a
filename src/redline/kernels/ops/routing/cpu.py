"""Top-k routing on the CPU."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redline.kernels.jit.compiler import Floats, Ints, at, given, kernel
from redline.kernels.jit.threads import ThreadTeam


class Routing(NamedTuple):
    ids: Tensor
    weights: Tensor
    prompts: slice | None = None  # the tokens that the experts round to FP8

    def among(self, held: range | None) -> "Routing":
        """Drops, in place, the choices outside `held`, and numbers the others from its start."""
        if held is not None:
            ids = self.ids.numpy()
            ids -= held.start
            elsewhere = (ids < 0) | (ids >= len(held))
            ids[elsewhere], self.weights.numpy()[elsewhere] = -1, 0
        return self


class _Choice(NamedTuple):
    ids: Ints
    weights: Floats
    logits: Floats
    allowed: Ints  # [experts] flags; None allows all
    experts: int
    k: int
    renormalize: int


@kernel(_Choice)
def route_kernel(jobs: Any, token: int, scratch: Any) -> None:
    job = jobs[0]
    logits, ids = at(job.logits, token * job.experts), at(job.ids, token * job.k)
    # An insertion sort, which gives distinct experts even when logits are NaN.
    chosen = 0
    for expert in range(job.experts):
        if given(job.allowed) and not job.allowed[expert]:
            continue
        rank, chosen = chosen, min(chosen + 1, job.k)
        while rank > 0 and logits[expert] > logits[ids[rank - 1]]:
            if rank < job.k:
                ids[rank] = ids[rank - 1]
            rank -= 1
        if rank < job.k:
            ids[rank] = expert
    best = np.float64(logits[ids[0]])
    mass = 0.0
    for i in range(chosen if job.renormalize else job.experts):
        mass += math.exp(logits[ids[i] if job.renormalize else i] - best)
    weights = at(job.weights, token * job.k)
    for i in range(chosen):
        weights[i] = math.exp(logits[ids[i]] - best) / mass
    for i in range(chosen, job.k):
        ids[i], weights[i] = -1, 0


def route(team: ThreadTeam, logits: Tensor, k: int, renormalize: bool, baseline: int) -> Routing:
    tokens, experts = logits.shape
    if not 1 <= k <= experts:
        raise ValueError(f"cannot choose {k} of {experts} experts")
    allowed = None
    if baseline:
        flags = np.zeros(experts, np.int32)
        flags[route(team, logits, baseline, True, 0).ids.numpy()] = 1
        allowed = torch.from_numpy(flags)
    ids = torch.empty(tokens, k, dtype=torch.int32)
    weights = torch.empty(tokens, k, dtype=torch.float32)
    team.run(route_kernel, _Choice(ids, weights, logits, allowed, experts, k, renormalize), tokens)
    return Routing(ids, weights)
