"""Two-batch overlap: one half of a large step computes while the other's all-reduce is under way.

The first half is then like an earlier step, so no token's bits change. That needs a batch in which
no token reads what a later one caches.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput

_ALIGNMENT = 16  # tokens


def halves_of(batch: Batch) -> list[tuple[slice, Batch]]:
    """Cuts a padded batch in two, and returns each half's tokens and batch.

    The halves keep the whole batch's work lists, so kernels that walk those cannot take them.
    """
    tokens = len(batch.rows)
    middle = -(-tokens // (2 * _ALIGNMENT)) * _ALIGNMENT

    def cut(count: Tensor) -> tuple[Tensor, Tensor]:
        return count.clamp(max=middle), wait_until_written((count - middle).clamp(min=0))

    counts = cut(batch.count)  # this also cuts the range of the prompt tokens, if the count has one
    prompt_counts = (None, None) if batch.prompt_count is None else cut(batch.prompt_count)
    slices = slice(0, middle), slice(middle, tokens)
    return [
        (
            own,
            dataclasses.replace(
                batch,
                count=count,
                prompt_count=prompt_count,
                token_ids=batch.token_ids[own],
                rows=batch.rows[own],
                positions=batch.positions[own],
                slots=batch.slots[own],
            ),
        )
        for own, count, prompt_count in zip(slices, counts, prompt_counts, strict=True)
    ]


def wait_until_written(count: Tensor) -> Tensor:
    count.clone()  # our kernels read counts before their PDL wait; a plain launch orders the write
    return count


class ExchangeStream:
    """A second CUDA stream, which runs all-reduces in the order in which they were started."""

    def __init__(self, device: torch.device) -> None:
        # Its priority gives NCCL's blocks the first free SMs. The emulator has no streams.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def start(
        self, exchange: Callable[[Tensor], BlockOutput], part: Tensor
    ) -> Callable[[], BlockOutput]:
        """Queues `exchange(part)` after the current stream's work so far.

        Returns a function that makes the current stream wait for it, and gives the result.
        """
        if self._stream is None:
            summed = exchange(part)
            return lambda: summed
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            summed = exchange(part)
        # The allocator would reuse `part` on the current stream at once, so it is held until the
        # wait. The result's memory is only reused by a later exchange, which follows its readers.
        done, held = self._stream.record_event(), [part]

        def wait() -> BlockOutput:
            torch.cuda.current_stream().wait_event(done)
            held.clear()
            return summed

        return wait
