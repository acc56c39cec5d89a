"""The step between two blocks: add one's output to the residual, and read the next's input."""

import math

from msgspec.structs import replace
from torch import Tensor

from redline.kernels.interface import Kernels
from redline.kernels.layer_weights import HyperConnectionWeights
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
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
        assert spec is not None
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


def connection(shape: ModelShape, weights: Loaded, kernels: Kernels) -> AddNorm | HyperConnection:
    return (HyperConnection if shape.hyper_connections else AddNorm)(shape, weights, kernels)
