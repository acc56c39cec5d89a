"""Chooses at start-up how small all-reduces travel, by checking and timing each way."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from redline.kernels.batch import BlockOutput
from redline.kernels.cuda.runtime import Runtime
from redline.kernels.mailbox import MOST_RANKS, MOST_TOKENS, Mailbox
from redline.kernels.ops.norm.gpu import add_norm, gather_ranks
from redline.parallel import mailboxes
from redline.parallel.group import Group
from redline.parallel.links import microseconds
from redline.spec.cost.collectives import sums_in_one_round

_PLACES = {"symmetric": "peer memory", "host": "host memory"}
# So many sums of each size are checked. No barrier runs between them, so the ranks can drift apart.
_CHECKED_SUMS = 16
_DEADLINE_SECONDS = 20.0  # for the whole trial of one back end, which takes under a second
_CALLS = 32


class Trial(NamedTuple):
    """What one back end did. It is the same on all ranks, apart from `mailbox` and the wording."""

    backend: str
    microseconds: dict[int, float]  # of a sum with its norm, by the number of tokens
    mailbox: Mailbox | None = None
    problem: str | None = None
    is_broken: bool = False  # it was available, but gave wrong bits or none


class Choice(NamedTuple):
    backend: str
    reason: str
    mailbox: Mailbox | None


def choose_backend(group: Group, runtime: Runtime, hidden: int, asked: str | None) -> Choice:
    """A back end that was `asked` for is used if it works, even where it is slower.

    The chosen mailbox also carries the group's small all-gathers from then on.
    """
    choice = choose(run_trials(group, runtime, hidden, [asked] if asked else _PLACES), bool(asked))
    if choice.mailbox:
        group.gather_small = partial(gather_ranks, runtime, mailbox=choice.mailbox)
    return choice


def choose(trials: list[Trial], forced: bool = False) -> Choice:
    """Picks the fastest back end for one token. It serves all sizes at which it beats NCCL."""
    library, *others = trials
    findings = [
        f"{_PLACES.get(one.backend, one.backend)} "
        + (
            f"is not used, since {one.problem}"
            if one.problem
            else f"takes {one.microseconds[1]:.1f} us"
        )
        for one in trials
    ]
    reason = f"for one token's sum, {'; '.join(findings)}"
    working = [one for one in others if one.mailbox] + [library] * (not forced)
    best = min(working, key=lambda one: one.microseconds[1], default=library)
    if best.mailbox:
        for tokens, time in best.microseconds.items():
            if time > library.microseconds[tokens] and not forced:
                break
            best.mailbox.tokens = tokens
        reason += f"; sums of over {best.mailbox.tokens} tokens go by {library.backend}"
    return Choice(best.backend, reason, best.mailbox)


def run_trials(
    group: Group, runtime: Runtime, hidden: int, backends: Iterable[str] = _PLACES
) -> list[Trial]:
    """Returns the trial of the group's own library, and then one for each of `backends`."""
    sums = _Sums(group, runtime, hidden)
    trials = [Trial("gloo" if group.is_gloo else "nccl", sums.times(sums.gathered))]
    for backend in backends:
        place = mailboxes.in_host_memory if backend == "host" else mailboxes.in_peer_memory
        found: Mailbox | str = f"it takes at most {MOST_RANKS} ranks"
        if group.size <= MOST_RANKS:
            found = place(group, hidden, runtime.device)
        trials.append(
            Trial(backend, {}, problem=found)
            if isinstance(found, str)
            else sums.trial(backend, found)
        )
    return trials


class _Sums:
    """Runs all-reduces of random values, which differ by rank, at each size a mailbox takes."""

    def __init__(self, group: Group, runtime: Runtime, hidden: int) -> None:
        self._group, self._runtime, device = group, runtime, runtime.device
        sizes = [1 << bits for bits in range(MOST_TOKENS.bit_length())]
        sizes = [n for n in sizes if n == 1 or sums_in_one_round(group.size, 2 * n * hidden)]
        self._counts = {n: torch.tensor([n], dtype=torch.int32, device=device) for n in sizes}
        random = torch.Generator().manual_seed(group.rank)
        parts = torch.randn(_CHECKED_SUMS, sizes[-1], hidden, generator=random)
        self._parts, self._gain = parts.bfloat16().to(device), torch.ones(hidden, device=device)

    def gathered(self, part: Tensor) -> BlockOutput:
        return BlockOutput(self._group.all_gather(part).flatten(0, 1), ranks=self._group.size)

    def trial(self, backend: str, mailbox: Mailbox) -> Trial:
        def posted(part: Tensor) -> BlockOutput:
            return BlockOutput(part, mailbox=mailbox)

        def everywhere(holds: bool) -> bool:
            return self._group.all_agree(holds, self._runtime.device)

        with self._runtime.dry_run():
            self._results(posted)
        expected = self._results(self.gathered)  # this also waits for every rank's compiler
        deadline = threading.Timer(_DEADLINE_SECONDS, mailbox.give_up)
        deadline.start()
        try:
            self._sum(first := self._residual(1), posted(self._parts[0, :1]))
            first.cpu()  # waits for that one sum, so that no more are queued if nothing arrives
            is_right = everywhere(not mailbox.has_given_up)
            is_right = is_right and everywhere(torch.equal(self._results(posted), expected))
            times = self.times(posted) if is_right else {}
        finally:
            deadline.cancel()
            deadline.join()
        if not everywhere(not mailbox.has_given_up):
            problem = f"its writes did not arrive within {_DEADLINE_SECONDS:g} s"
        elif not is_right:
            problem = "its writes arrived damaged"
        else:
            return Trial(backend, times, mailbox)
        return Trial(backend, {}, None, f"{problem} (check the IOMMU and ACS)", is_broken=True)

    def times(self, exchange: Callable[[Tensor], BlockOutput]) -> dict[int, float]:
        def run(residual: Tensor) -> None:
            self._sum(residual, exchange(self._parts[0, : len(residual)]))

        timed = self._group, self._runtime.device, _CALLS
        return {n: microseconds(partial(run, self._residual(n)), *timed) for n in self._counts}

    def _results(self, exchange: Callable[[Tensor], BlockOutput]) -> Tensor:
        """Each residual holds all the sums of its size."""
        residuals = list(map(self._residual, self._counts))
        for parts in self._parts:
            for residual in residuals:
                self._sum(residual, exchange(parts[: len(residual)]))
        return torch.cat(residuals).cpu()

    def _residual(self, tokens: int) -> Tensor:
        return self._gain.new_zeros(tokens, len(self._gain))

    def _sum(self, residual: Tensor, branch: BlockOutput) -> None:
        add_norm(
            self._runtime, residual, branch, 1.0, self._gain, 1e-6, self._counts[len(residual)]
        )
