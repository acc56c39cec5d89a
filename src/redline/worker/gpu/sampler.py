"""Samples on a GPU whose output head is divided among ranks. Every way gives the same bits."""

from torch import Tensor

from redline.kernels.batch import LogitsIndices
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.ops.sampling import gpu as sampling
from redline.kernels.sampling_rows import Samples
from redline.models.decoder import Decoder
from redline.spec.cost.collectives import divides_reads
from redline.worker.head import sample_tokens
from redline.worker.state import DeviceState


class GpuSampler:
    """Does what `sample_tokens` does, but ranks exchange fewer logits where they can."""

    def __init__(self, model: Decoder, runtime: Runtime, state: DeviceState) -> None:
        self._model, self._runtime, self._state = model, runtime, state
        self._group = model.ranks.attention

    def __call__(
        self, hidden: Tensor, reads: LogitsIndices, out: Samples, *, drafting: bool = False
    ) -> None:
        """With many reads, each rank samples some of them, and the ranks exchange the results."""
        model, state, group = self._model, self._state, self._group
        if group.size == 1:
            sample_tokens(model, state, hidden, reads, out, drafting=drafting)
            return
        head = model.draft_head if drafting else model.head
        tables, masks = (state.draft_tables, None) if drafting else (state.tables, state.masks)

        def sample(parts: Tensor, reads: LogitsIndices, out: Samples, masks: Tensor | None) -> None:
            logits, step = head.join(parts), (model.shape.logits_divisor, state.sampling, reads)
            found = sampling.summarize_shares(self._runtime, logits, *step, head.share, False)
            sampling.sample_shares(
                self._runtime, logits, found, *step, tables, out, masks, head.share
            )

        own = self._own_logits(hidden, reads, drafting)
        if not divides_reads(group.size, len(own), own.nbytes):
            sample(group.all_gather(own), reads, out, masks)
            return
        each = len(own) // group.size
        ours = slice(group.rank * each, (group.rank + 1) * each)
        columns = reads.tokens, reads.rows, reads.positions, reads.targets
        some = LogitsIndices(reads.count - ours.start, *(column[ours] for column in columns))
        words, results = Samples.packed(each, own.device)
        parts = group.all_to_all(own.unflatten(0, (group.size, each)))
        sample(parts, some, results, None if masks is None else masks[ours])
        sampling.merge_samples(self._runtime, group.all_gather(words), reads, tables, out)

    def by_candidates(self, hidden: Tensor, reads: LogitsIndices, out: Samples) -> None:
        """Ranks exchange only two tokens from each segment of their logits.

        That suffices if no read has a target, and no read's request `needs_all_logits`.
        """
        runtime, state, share = self._runtime, self._state, self._model.head.share
        step = self._model.shape.logits_divisor, state.sampling, reads
        own = self._own_logits(hidden, reads, False)
        found = self._group.all_gather(
            sampling.summarize_shares(runtime, own, *step, share, True)[0]
        )
        sampling.sample_shares(runtime, None, found, *step, state.tables, out, None, share)

    def _own_logits(self, hidden: Tensor, reads: LogitsIndices, drafted: bool) -> Tensor:
        rows = self._model.kernels.gather(hidden, reads)
        return self._model.logits(rows, reads.count, drafted=drafted, joined=False)
