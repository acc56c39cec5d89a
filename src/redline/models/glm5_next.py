"""GLM-5.3-Flash's residual path: DeepSeek-V4's streams, which are averaged at the model's end."""

from torch import Tensor

from redline.kernels.batch import Batch
from redline.layers.forward_pass import ForwardPass
from redline.models.decoder import Decoder


class Glm5NextDecoder(Decoder):
    """Its hidden state is the normed mean of the streams, and its MTP head is GLM-5's."""

    def _embed(self, batch: Batch) -> Tensor:
        streams = self.shape.residual_width // self.shape.hidden
        return self.kernels.hc_expand(self._embedding(batch), streams, None, batch.count)

    def _finish(self, residual: Tensor, step: ForwardPass, drafting: bool) -> Tensor:
        if self.shape.rank.is_last_stage:
            return super()._finish(residual, step, drafting)
        assert step.output is not None
        self.kernels.hc_mix(residual, (step.output, step.hc_coefficients), None, step.batch.count)
        return residual[:, : self.shape.hidden]  # only the last stage's hidden states are read
