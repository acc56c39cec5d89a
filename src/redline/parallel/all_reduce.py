"""The all-reduce of a block's output, which always adds the ranks' parts in rank order.

A ring all-reduce would add them in an order that depends on the message's size, and so on the
batch.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from redline.kernels.batch import Batch, BlockOutput, LogitsIndices
from redline.kernels.interface import Kernels
from redline.parallel.group import Group
from redline.parallel.ranks import Ranks
from redline.parallel.two_batch_overlap import wait_until_written
from redline.spec.cost.collectives import sums_in_one_round

FeedForward = Callable[[Tensor, Batch], BlockOutput]


class AllReduce:
    """Sums the attention and feed-forward outputs over the ranks, for one forward pass.

    The decoder makes one for each batch. The smallest outputs are exchanged by the next norm kernel
    itself, if the ranks have a mailbox. Other small ones are all-gathered whole, and a large one is
    summed in slices. All give the same bits. `with_ids` says that some layer routes by token id.
    """

    def __init__(
        self, ranks: Ranks, kernels: Kernels, batch: Batch, *, with_ids: bool = False
    ) -> None:
        self._ranks, self._kernels, self._batch = ranks, kernels, batch
        self._dp_tokens = None
        if ranks.across.size > 1:
            self._dp_tokens = _DpTokens(ranks.across, kernels, batch, with_ids)
        self._every_row: Tensor | None = None

    def attention(self, part: BlockOutput) -> BlockOutput:
        """Exchanges the parts. The next norm kernel finishes the sum, and adds the residual."""
        group = self._ranks.attention
        if group.size == 1:
            return part
        mailbox, tokens = self._ranks.mailbox, len(self._batch.rows)
        if mailbox and tokens <= mailbox.tokens:
            group.stats.count("all_gather", (group.size - 1) * tokens * part.values[0].nbytes)
            return part._replace(mailbox=mailbox)
        return self.exchange(self.own_sum(part))

    def own_sum(self, part: BlockOutput) -> Tensor:
        return self._values(part, self._batch.count)

    def exchange(self, values: Tensor) -> BlockOutput:
        """The collectives of `attention`, for the result of `own_sum`."""
        group = self._ranks.attention
        if sums_in_one_round(group.size, values.nbytes):
            return BlockOutput(group.all_gather(values).flatten(0, 1), ranks=group.size)
        return self._in_slices(group, values[None])

    def feed_forward(self, layer: FeedForward, x: Tensor) -> BlockOutput:
        dp_tokens = self._dp_tokens
        if dp_tokens is None:
            return self.attention(layer(x, self._batch))
        values = self._values(layer(dp_tokens.join(x), dp_tokens.batch), dp_tokens.batch.count)
        return self._in_slices(self._ranks.tensor, dp_tokens.part(values))

    def _in_slices(self, senders: Group, values: Tensor) -> BlockOutput:
        """`values` is [DP ranks, tokens, hidden]. Each rank sums one slice for its DP rank."""
        owners, tokens = self._ranks.attention, len(self._batch.rows)
        _, padded, hidden = values.shape
        parts = senders.all_to_all(values.view(senders.size, padded, hidden // owners.size))
        if owners.size == 1:
            return BlockOutput(parts[:, :tokens].flatten(0, 1), ranks=senders.size)
        if self._every_row is None:  # a slice is a run of values, whose rows are not tokens
            self._every_row = wait_until_written(self._batch.count.new_full([1], padded))
        summed = BlockOutput(parts.flatten(0, 1), ranks=senders.size)
        slices = owners.all_gather(self._kernels.sum_block_output(summed, self._every_row))
        return BlockOutput(slices.view(padded, hidden)[:tokens])

    def _values(self, output: BlockOutput, count: Tensor) -> Tensor:
        whole = output.weights is None and output.slices == 1
        return output.values if whole else self._kernels.sum_block_output(output, count)


class _DpTokens:
    """Under DP attention, joins the tokens of all DP ranks into one batch for the MoE or MLP.

    Every DP rank sends the same padded length. On a GPU, only the device knows how many of those
    tokens are real.
    """

    def __init__(self, group: Group, kernels: Kernels, batch: Batch, with_ids: bool) -> None:
        self._group, self._kernels = group, kernels
        counts = group.all_gather(batch.count[:1]).flatten().clone()
        self._length, size = len(batch.rows), group.size * len(batch.rows)
        if not kernels.pads:
            self._length, size = int(counts.max()), int(counts.sum())
        ends, device, last = counts.cumsum(0).int(), counts.device, group.size * self._length - 1
        starts, order = ends - counts, torch.arange(size, dtype=torch.int32, device=device)
        owners = torch.searchsorted(ends, order, right=True).clamp(max=group.size - 1)
        sources = (owners * self._length + order - starts[owners]).clamp(max=last).int()
        targets = (starts[:, None] + order[: self._length]).clamp(max=size - 1).flatten()
        self._joined = LogitsIndices(ends[-1:], *[sources] * 4)
        self._parted = LogitsIndices(
            wait_until_written(counts.new_full([1], len(targets))), *[targets] * 4
        )

        history = batch.tables.history.view(-1)
        if with_ids:  # the padding's slots may hold anything
            ids = history[batch.slots.clamp(0, len(history) - 1)]
            history = group.all_gather(self._padded(ids)).flatten()[sources]
        tables = dataclasses.replace(batch.tables, history=history)
        self.batch = Batch(ends[-1:], order, order, order, order, tables)

    def join(self, x: Tensor) -> Tensor:
        gathered = self._group.all_gather(self._padded(x))
        return self._kernels.gather(gathered.flatten(0, 1), self._joined)

    def part(self, values: Tensor) -> Tensor:
        """Splits the joined batch's values again, into [DP ranks, padded length, hidden]."""
        return self._kernels.gather(values, self._parted).unflatten(0, (self._group.size, -1))

    def _padded(self, x: Tensor) -> Tensor:
        missing = self._length - len(x)
        return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if missing else x
