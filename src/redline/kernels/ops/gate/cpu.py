"""x times the sigmoid of a logit, on the CPU."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from redline.kernels.jit.compiler import Floats, at, kernel
from redline.kernels.jit.threads import ThreadTeam


class _Gate(NamedTuple):
    out: Floats
    x: Floats
    logits: Floats
    gates: int
    span: int  # how many values share one gate


@kernel(_Gate)
def gate_kernel(jobs: Any, token: int, scratch: Any) -> None:
    job = jobs[0]
    for gate in range(token * job.gates, (token + 1) * job.gates):
        factor = 1 / (1 + math.exp(-job.logits[gate]))
        x, out = at(job.x, gate * job.span), at(job.out, gate * job.span)
        for i in range(job.span):
            out[i] = x[i] * factor


def apply_gate(team: ThreadTeam, x: Tensor, logits: Tensor) -> Tensor:
    """A token has a logit for each of its values, or one for them all."""
    (tokens, width), gates = x.shape, logits.shape[1]
    if len(logits) != tokens or gates not in (1, width):
        raise ValueError(f"the logits must match {tokens} tokens of {width}")
    out = torch.empty_like(x)
    team.run(gate_kernel, _Gate(out, x, logits, gates, width // gates), tokens)
    return out
