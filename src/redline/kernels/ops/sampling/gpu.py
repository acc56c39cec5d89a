"""Launches segment_stats.cu and then sample.cu."""

from torch import Tensor

from redline.kernels.batch import LogitsIndices, Tables
from redline.kernels.cuda.compiler import kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.sampling_rows import Samples
from redline.spec.sampling import MAX_LOGIT_BIASES, MAX_PROBES, MAX_STOP_IDS, MAX_TOP_LOGPROBS

_SEGMENT = 4096  # logits per block; it fixes the order of the softmax's sum
_DEFINES = {
    "MAX_PROBES": MAX_PROBES,
    "MAX_STOP_IDS": MAX_STOP_IDS,
    "MAX_LOGIT_BIASES": MAX_LOGIT_BIASES,
    "SEGMENT": _SEGMENT,
}
_STATS = kernel("ops/sampling/segment_stats.cu", 256, **_DEFINES)
_SAMPLE = kernel("ops/sampling/sample.cu", 1024, MAX_TOP_LOGPROBS=MAX_TOP_LOGPROBS, **_DEFINES)


def sample(
    runtime: Runtime,
    logits: Tensor,
    divisor: float,
    rows: Tensor,
    reads: LogitsIndices,
    tables: Tables,
    out: Samples,
    masks: Tensor | None = None,
) -> None:
    """The rows of `logits` must be padded to a multiple of four, as `gemm` leaves them."""
    (count, vocab), pitch = logits.shape, logits.stride(0)
    assert pitch % 4 == 0
    summaries = logits.new_empty(count * -(-vocab // _SEGMENT), 4)
    step = rows, reads.count, reads.rows, reads.positions, reads.targets
    runtime.launch(_STATS, len(summaries), logits, *step, summaries, vocab, pitch, 1 / divisor)
    runtime.launch(
        _SAMPLE,
        count,
        *(logits, summaries, logits.new_empty(count, pitch), *step),
        *(tables.pages, tables.history, tables.last_tokens, *out, masks),
        *(vocab, pitch, tables.pages.shape[1], 1 / divisor),
    )
