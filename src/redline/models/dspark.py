"""DeepSeek-V4 with DSpark's drafter in place of an MTP head. `DSparkSpec` outlines its maths."""

from functools import partial

import torch
from torch import Tensor

from redline.kernels.batch import Batch
from redline.kernels.interface import Kernels
from redline.layers.forward_pass import ForwardPass
from redline.layers.loader import Loaded
from redline.models.decoder import Caches
from redline.models.deepseek_v4 import DeepSeekV4Decoder
from redline.parallel.ranks import Ranks
from redline.spec.shape import ModelShape


class DSparkDecoder(DeepSeekV4Decoder):
    """Its hidden state is the output head's input, and then that of the drafter's cached rows.

    The second part is a projection of the target layers' outputs, each as the mean of its streams.
    """

    hidden_dtype = torch.bfloat16

    def __init__(
        self, shape: ModelShape, weights: Loaded, weight_bytes: int, kernels: Kernels, ranks: Ranks
    ) -> None:
        super().__init__(shape, weights, weight_bytes, kernels, ranks)
        assert shape.dspark is not None
        self._bigrams = weights["draft"]["bigrams"]
        # A layer's output reaches the streams when the next layer reads its input from them.
        following = [number + 1 - shape.first_layer for number in shape.dspark.target_layers]
        self._reads_last = len(self._layers) in following
        for layer in (self._layers[i] for i in following if i < len(self._layers)):
            layer.watch_input = partial(_record_mean, shape.hidden)

    def logits(
        self, hidden: Tensor, count: Tensor, *, drafted: bool = False, joined: bool = True
    ) -> Tensor:
        return self.head(hidden[:, : self.shape.hidden].contiguous(), count, joined)

    def draft_block(self, batch: Batch, caches: Caches) -> Tensor:
        """The hidden states of a batch of blocks, whose `logits` guess each token's follower."""
        return self._run(self._embed(batch), batch, caches[len(self._layers) :], drafting=True)

    def with_bigrams(self, logits: Tensor, previous: Tensor, count: Tensor) -> Tensor:
        """Corrects the logits at one position of each block, for the ids that precede the guess."""
        dtype = torch.bfloat16 if self.kernels.pads else torch.float32
        embedded = self._bigrams["table"][previous].to(dtype)
        return self._bigrams["head"](embedded, count, fp32=True).add_(logits)

    def fill_draft_cache(self, hidden: Tensor, batch: Batch, caches: Caches) -> None:
        """Every layer of the drafter makes its rows from the same input, and from no token id."""
        x = hidden[:, self.shape.hidden :].contiguous()
        for layer, cache in zip(self._draft_layers, caches[len(self._layers) :], strict=True):
            layer.attention.store(x, cache, batch)

    def _finish(self, residual: Tensor, step: ForwardPass, drafting: bool) -> Tensor:
        streams, count = super()._finish(residual, step, drafting), step.batch.count
        if self._reads_last and not drafting:
            _record_mean(self.shape.hidden, streams, step)
        x = self._head_input(streams, count, drafting)
        if drafting:
            return x
        (project,), (gain,), eps = self._joins, self._draft_gains, self.shape.norm.eps
        projected = project(torch.cat([t.to(x.dtype) for t in step.watched], 1), count, fp32=True)
        return torch.cat([x, self.kernels.add_norm(projected, None, 1.0, gain, eps, count)], 1)


def _record_mean(hidden: int, streams: Tensor, step: ForwardPass) -> None:
    step.watched.append(streams.unflatten(1, (-1, hidden)).mean(1))
