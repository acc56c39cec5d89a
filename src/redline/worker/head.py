"""From hidden states to results: the output head and sampling."""

from torch import Tensor

from redline.kernels.batch import LogitsIndices
from redline.kernels.sampling_rows import Samples
from redline.models.decoder import Decoder
from redline.spec.step import StepResult
from redline.worker.state import DeviceState


def sample_tokens(
    model: Decoder,
    state: DeviceState,
    hidden: Tensor,
    reads: LogitsIndices,
    out: Samples,
    *,
    drafting: bool = False,
) -> None:
    """A draft is sampled with the same noise as the token that verifies it, so more are right."""
    logits = model.logits(model.kernels.gather(hidden, reads), reads.count, drafted=drafting)
    tables, masks = (state.draft_tables, None) if drafting else (state.tables, state.masks)
    model.kernels.sample(
        logits, model.shape.logits_divisor, state.sampling, reads, tables, out, masks
    )


def to_result(samples: Samples, scored: bool, graphed: bool, seconds: float) -> StepResult:
    tokens, logprobs, top_ids, top_logprobs, probes = (tensor.numpy() for tensor in samples)
    if not scored:
        return StepResult(tokens, logprobs, graphed=graphed, busy_seconds=seconds)
    return StepResult(tokens, logprobs, top_ids, top_logprobs, probes, graphed, seconds)
