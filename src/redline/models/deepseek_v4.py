"""DeepSeek-V4's residual path: several streams, which hyper-connections mix around each block."""

import torch
from torch import Tensor

from redline.kernels.batch import Batch
from redline.layers.forward_pass import ForwardPass
from redline.layers.residual import HyperConnection
from redline.models.decoder import Decoder


class DeepSeekV4Decoder(Decoder):
    """Its hidden state is all the streams, which the MTP head reads. `logits` mixes them."""

    hidden_dtype = torch.float32

    def _head_input(self, hidden: Tensor, count: Tensor, drafted: bool) -> Tensor:
        end = self._draft_end if drafted else self._end
        assert isinstance(end, HyperConnection)
        return self.kernels.hc_mix(hidden, None, end.weights, count)[0]

    def _embed(self, batch: Batch) -> Tensor:
        return self._expand(self._embedding(batch), None, batch)

    def _finish(self, residual: Tensor, step: ForwardPass, drafting: bool) -> Tensor:
        assert step.output is not None
        self.kernels.hc_mix(residual, (step.output, step.hc_coefficients), None, step.batch.count)
        return residual

    def _draft_input(self, hidden: Tensor, batch: Batch) -> Tensor:
        kernels, count, eps = self.kernels, batch.count, self.shape.norm.eps
        (token_gain, stream_gain), (from_token, from_stream) = self._draft_gains, self._joins
        token = kernels.add_norm(self._embedding(batch), None, 1.0, token_gain, eps, count)
        rows = kernels.hc_norm(hidden, self.shape.hidden, stream_gain, eps, count)
        base = from_stream(*rows, fp32=True)
        return self._expand(from_token(token, count, fp32=True), base, batch)

    def _expand(self, x: Tensor, base: Tensor | None, batch: Batch) -> Tensor:
        streams = self.shape.residual_width // self.shape.hidden
        return self.kernels.hc_expand(x, streams, base, batch.count)
