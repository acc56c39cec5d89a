"""Launches segment_stats.cu and then sample.cu, for one rank or for several."""

from functools import partial

from torch import Tensor

from redline.kernels.batch import LogitsIndices, Tables
from redline.kernels.cuda.compiler import Kernel, kernel
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.sampling_rows import Samples, VocabShare
from redline.spec.sampling import MAX_LOGIT_BIASES, MAX_PROBES, MAX_STOP_IDS, MAX_TOP_LOGPROBS

_SEGMENT = 4096  # logits per block; it fixes the order of the softmax's sum
_DEFINES = {
    "MAX_PROBES": MAX_PROBES,
    "MAX_STOP_IDS": MAX_STOP_IDS,
    "MAX_LOGIT_BIASES": MAX_LOGIT_BIASES,
    "SEGMENT": _SEGMENT,
}
_STATS = partial(kernel, "ops/sampling/segment_stats.cu", 256, **_DEFINES)
_SAMPLE = partial(
    kernel, "ops/sampling/sample.cu", 1024, MAX_TOP_LOGPROBS=MAX_TOP_LOGPROBS, **_DEFINES
)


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
    summaries = logits.new_empty(count * -(-vocab // _SEGMENT), 4)
    step = _step(rows, reads)
    runtime.launch(_STATS(), len(summaries), logits, *step, summaries, vocab, pitch, 1 / divisor)
    _sample(runtime, _SAMPLE(), count, vocab, logits, summaries, divisor, step, tables, out, masks)


def summarize_shares(
    runtime: Runtime,
    logits: Tensor,
    divisor: float,
    rows: Tensor,
    reads: LogitsIndices,
    share: VocabShare,
    only_own: bool,
) -> Tensor:
    """Returns [ranks, reads, segments, 8] for whole logits, or [1, ...] for this rank's own."""
    ranks, first_rank, first_id = (
        (1, share.rank, share.first_id) if only_own else (share.ranks, 0, 0)
    )
    summaries = logits.new_empty(ranks, len(logits), -(-share.size // _SEGMENT), 8)
    runtime.launch(
        _STATS(SHARE=share.size),
        summaries.shape[:3].numel(),
        logits,
        *_step(rows, reads),
        *(summaries, share.vocab, logits.stride(0), len(logits), first_rank, first_id, 1 / divisor),
    )
    return summaries


def sample_shares(
    runtime: Runtime,
    logits: Tensor | None,
    summaries: Tensor,
    divisor: float,
    rows: Tensor,
    reads: LogitsIndices,
    tables: Tables,
    out: Samples,
    masks: Tensor | None,
    share: VocabShare,
) -> None:
    """`sample`, given all ranks' `summarize_shares`. Some requests need no `logits`."""
    build, sizes = _SAMPLE(SHARE=share.size), (summaries.shape[1], share.vocab)
    _sample(
        runtime, build, *sizes, logits, summaries, divisor, _step(rows, reads), tables, out, masks
    )


def merge_samples(
    runtime: Runtime, gathered: Tensor, reads: LogitsIndices, tables: Tables, out: Samples
) -> None:
    """`gathered` has each rank's `Samples.packed`, for an equal share of the reads."""
    sizes = {"MAX_TOP_LOGPROBS": MAX_TOP_LOGPROBS, "MAX_PROBES": MAX_PROBES}
    runtime.launch(
        kernel("ops/sampling/merge_samples.cu", 64, **sizes),
        len(reads.rows),
        *(gathered, reads.count, reads.rows, reads.targets, tables.last_tokens, *out),
        *(len(reads.rows) // len(gathered), gathered.stride(0)),
    )


def _step(rows: Tensor, reads: LogitsIndices) -> tuple[Tensor, ...]:
    return rows, reads.count, reads.rows, reads.positions, reads.targets


def _sample(
    runtime: Runtime,
    build: Kernel,
    count: int,
    vocab: int,
    logits: Tensor | None,
    summaries: Tensor,
    divisor: float,
    step: tuple[Tensor, ...],
    tables: Tables,
    out: Samples,
    masks: Tensor | None,
) -> None:
    pitch = 0 if logits is None else logits.stride(0)
    assert pitch % 4 == 0
    runtime.launch(
        build,
        count,
        *(logits, summaries, summaries.new_empty(count, pitch), *step),
        *(tables.pages, tables.history, tables.last_tokens, *out, masks),
        *(vocab, pitch, tables.pages.shape[1], 1 / divisor),
    )
