"""What the layers share during one forward pass."""

from dataclasses import dataclass, field

from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput
from redline.kernels.interface import HcCoefficients


@dataclass
class ForwardPass:
    """The batch, and the results that one layer leaves for later ones. It lasts for one pass."""

    batch: Batch
    output: BlockOutput | None = None  # the last block's, not yet added to the residual
    picks: Tensor | None = None  # from the last indexer
    slot_tokens: Tensor | None = None  # from `Kernels.locate_tokens`
    hc_coefficients: HcCoefficients = None  # from the last hyper-connection
    watched: list[Tensor] = field(default_factory=list)  # from `DecoderLayer.watch_input`
