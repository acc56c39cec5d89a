"""The memory through which the ranks' norm kernels exchange a small all-reduce's parts."""

from collections.abc import Sequence

import numpy as np
import torch

MOST_TOKENS, MOST_RANKS = 32, 8  # a warp polls all ranks at once, and holds their parts
LINE_BYTES, _LINE_PITCH = 512, 640  # what a warp exchanges, and its room with the trailer


def lines_of(hidden: int) -> int:
    """The lines that a token's bf16 row takes."""
    return -(-2 * hidden // LINE_BYTES)


def inbox_bytes(ranks: int, hidden: int) -> int:
    """Two rounds of every rank's lines for the sums, and as many for the all-gathers."""
    return 2 * MOST_TOKENS * lines_of(hidden) * 2 * ranks * _LINE_PITCH


class Mailbox:
    """One rank's view of the inboxes, as ops/norm/mailbox.cuh uses them.

    All ranks must launch the same exchanges in the same order, with the same counts. `inboxes` are
    the device addresses of zeroed memory: one for each rank, or one that all share. `owner` keeps
    that memory mapped.
    """

    def __init__(
        self,
        rank: int,
        ranks: int,
        hidden: int,
        inboxes: Sequence[int],
        device: torch.device,
        owner: object,
    ) -> None:
        self.rank, self.ranks, self.inboxes, self._owner = rank, ranks, len(inboxes), owner
        self.tokens = MOST_TOKENS  # larger sums go another way
        # The host writes a request to stop, and the kernels then a flag for each awaited rank.
        status = torch.zeros(1 + ranks, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._status = status.numpy()
        self._token_bytes = lines_of(hidden) * LINE_BYTES
        self.sum_lines = MOST_TOKENS * lines_of(hidden)  # those of the all-gathers follow
        self.rounds = torch.zeros(2 * self.sum_lines, dtype=torch.int32, device=device)
        self.squares = torch.zeros(MOST_TOKENS, 32, dtype=torch.int64, device=device)
        # A launch's integers have 32 bits, so an address takes two.
        addresses = np.array([status.data_ptr(), *inboxes], np.uint64).view(np.int32).tolist()
        self.struct = *addresses, self.rounds, rank

    @property
    def defines(self) -> dict[str, int]:
        return {"RANKS": self.ranks, "INBOXES": self.inboxes}

    def can_gather(self, nbytes: int) -> bool:
        """Whether an all-gather of so many bytes from each rank is no larger than a sum may be."""
        return 0 < nbytes <= self.tokens * self._token_bytes and nbytes % 16 == 0

    @property
    def awaited(self) -> list[int]:
        """The ranks for which a kernel has waited for milliseconds. Any thread may ask."""
        return [rank for rank in range(self.ranks) if self._status[1 + rank]]

    @property
    def has_given_up(self) -> bool:
        return bool(self._status[0])

    def give_up(self) -> None:
        """Ends every wait, now and later. The mailbox is of no use afterwards."""
        self._status[0] = 1
