from redline.kernels.layer_weights import HyperConnectionWeights
from redline.layers.loader import Loader
from redline.layers.norm import load_gain
from redline.spec.shape import ModelShape
from redline.spec.weights import TensorSpec


def load_connection(
    loader: Loader, name: str, norm: str, shape: ModelShape, *, last: bool = False
) -> HyperConnectionWeights:
    """A hyper-connection and the norm after it. The `last` only reads the streams."""
    loader.require("hyper_connections")
    assert shape.streams is not None
    n = shape.streams.count
    logits = n if last else (2 + n) * n
    return HyperConnectionWeights(
        shape.streams,
        projection=loader.tensor(
            TensorSpec(f"{name}_fn", (logits, n * shape.hidden), "projection")
        ),
        offsets=loader.tensor(TensorSpec(f"{name}_base", (logits,), "offset")),
        scales=loader.tensor(TensorSpec(f"{name}_scale", (1 if last else 3,), "norm")),
        gain=load_gain(loader, norm, shape.hidden, shape),
        norm_eps=shape.norm_eps,
    )
