"""The memory through which the ranks' norm kernels exchange a small all-reduce's parts."""

from collections.abc import Sequence

import torch

MOST_TOKENS, MOST_RANKS = 32, 8  # a block polls all ranks at once, and holds their parts


def inbox_bytes(ranks: int, hidden: int) -> int:
    """Two rounds of every rank's bf16 rows, which the rounds' numbers make twice as large."""
    return MOST_TOKENS * 2 * ranks * 4 * hidden


class Mailbox:
    """One rank's view of the inboxes, as ops/norm/mailbox.cuh uses them.

    All ranks must launch the same sums in the same order, with the same counts. `inboxes` are the
    device addresses of zeroed memory: one for each rank, or one that all share. `owner` keeps that
    memory mapped.
    """

    def __init__(
        self, rank: int, ranks: int, inboxes: Sequence[int], device: torch.device, owner: object
    ) -> None:
        self.rank, self.ranks, self.inboxes, self._owner = rank, ranks, len(inboxes), owner
        self.tokens = MOST_TOKENS  # larger sums go another way
        # The kernel writes a mask of the ranks that it waits for, and the host a request to stop.
        status = torch.zeros(2, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._status = status.numpy()
        self.addresses = torch.tensor([*inboxes, status.data_ptr()], device=device)
        self.rounds = torch.zeros(MOST_TOKENS, dtype=torch.int32, device=device)

    @property
    def awaited(self) -> list[int]:
        """The ranks for which a kernel has waited for milliseconds. Any thread may ask."""
        return [rank for rank in range(self.ranks) if self._status[0] >> rank & 1]

    @property
    def has_given_up(self) -> bool:
        return bool(self._status[1])

    def give_up(self) -> None:
        """Ends every wait, now and later. The mailbox is of no use afterwards."""
        self._status[1] = 1
