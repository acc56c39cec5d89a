"""The step between two blocks: add one's output to the residual, and read the next's input."""

import math

from msgspec.structs import replace
from torch import Tensor

from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import HyperConnectionWeights
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.spec.layers.blocks import HyperConnectionSpec
from redline.spec.layers.gated_residual import GatedResidualSpec
from redline.spec.shape import ModelShape


class AddNorm:
    """Adds `step.output` to the residual, in place, and returns the residual's RMS norm."""

    def __init__(self, shape: ModelShape, weights: Loaded, kernels: Kernels) -> None:
        kernels.prepare("add_norm")
        self._kernels = kernels
        self._constants = shape.residual_multiplier, weights["gain"], shape.norm.eps

    def __call__(self, residual: Tensor, step: ForwardPass) -> Tensor:
        return self._kernels.add_norm(residual, step.output, *self._constants, step.batch.count)


class HyperConnection:
    """Does the same for a residual of several streams."""

    def __init__(self, shape: ModelShape, weights: Loaded, kernels: Kernels) -> None:
        kernels.prepare("hyper_connections")
        self._kernels, spec = kernels, shape.hyper_connections
        assert isinstance(spec, HyperConnectionSpec)
        if "projection" not in weights:  # a mean reads each stream with sigmoid(offset) = 1 / count
            gain, spec = weights["gain"], replace(spec, eps=0.0)
            weights = weights | {
                "projection": gain.new_zeros(spec.count, shape.residual_width),
                "offsets": gain.new_full((spec.count,), -math.log(spec.count - 1)),
                "scales": gain.new_ones(1),
            }
        self.weights = HyperConnectionWeights(spec, **weights, norm_eps=shape.norm.eps)

    def __call__(self, streams: Tensor, step: ForwardPass) -> Tensor:
        written = None if step.output is None else (step.output, step.hc_coefficients)
        x, step.hc_coefficients = self._kernels.hc_mix(
            streams, written, self.weights, step.batch.count
        )
        return x


class GatedResidual:
    """Does the same with Qwen4's gates. `kernels/ops/gated_residual/reference.py` has the maths."""

    def __init__(self, shape: ModelShape, weights: Loaded, kernels: Kernels) -> None:
        kernels.prepare("gated_residual")
        assert isinstance(shape.hyper_connections, GatedResidualSpec)
        self._kernels, self._spec, self._eps = kernels, shape.hyper_connections, shape.norm.eps
        self._gain, self._down, self._up = weights["gain"], weights["down"], weights["up"]

    def __call__(self, streams: Tensor, step: ForwardPass) -> Tensor:
        normed = write_streams(
            self._kernels, streams, self._spec.count, self._gain, self._eps, step
        )
        x, step.hc_coefficients = self._gated(normed, step.batch.count)
        return x

    def read(self, streams: Tensor, count: Tensor) -> Tensor:
        """Only reads the streams, as the model's end does."""
        constants = self._spec.count, None, self._gain, self._eps
        return self._gated(self._kernels.write_streams(streams, *constants, count), count)[0]

    def _gated(self, normed: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        kernels, n = self._kernels, self._spec.count
        if len(self._down.packs) == 1:  # it is as short and as wide as a router
            logits = kernels.router_logits(normed, self._down.packs[0], count)
        else:
            logits = self._down(normed, count, fp32=True)
        if fused := kernels.gate_streams(normed, logits, self._up.packs[0], n, count):
            return fused
        low, weights = kernels.activate_streams(logits, n, self._spec.rank, count)
        return kernels.read_streams(normed, self._up(low, count), n, count), weights


def write_streams(
    kernels: Kernels, streams: Tensor, n: int, gain: Tensor | None, eps: float, step: ForwardPass
) -> Tensor:
    """Adds `step.output` to a gated residual's streams, and returns their norms."""
    written = None if step.output is None else (step.output, step.hc_coefficients)
    return kernels.write_streams(streams, n, written, gain, eps, step.batch.count)


def connection(
    shape: ModelShape, weights: Loaded, kernels: Kernels
) -> AddNorm | HyperConnection | GatedResidual:
    if isinstance(shape.hyper_connections, GatedResidualSpec):
        return GatedResidual(shape, weights, kernels)
    return (HyperConnection if shape.hyper_connections else AddNorm)(shape, weights, kernels)
