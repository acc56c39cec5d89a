"""Qwen4's residual path: several streams, which each block reads and writes through gates."""

from torch import Tensor

from redline.layers.forward_pass import ForwardPass
from redline.layers.residual import GatedResidual, write_streams
from redline.models.deepseek_v4 import DeepSeekV4Decoder


class Qwen4Decoder(DeepSeekV4Decoder):
    """The streams start, and reach the MTP head, as DeepSeek-V4's do."""

    def _head_input(self, hidden: Tensor, count: Tensor, drafted: bool) -> Tensor:
        end = self._draft_end if drafted else self._end
        assert isinstance(end, GatedResidual)
        return end.read(hidden, count)

    def _finish(self, residual: Tensor, step: ForwardPass, drafting: bool) -> Tensor:
        streams = self.shape.residual_width // self.shape.hidden
        write_streams(self.kernels, residual, streams, None, 0.0, step)
        return residual
