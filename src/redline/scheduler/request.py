"""What the scheduler keeps of a request whether or not it holds a row."""

from dataclasses import dataclass

from redline.spec.sampling import Sampling
from redline.spec.step import Ints


@dataclass(eq=False, slots=True)
class Request:
    """One sequence in the core, from `Scheduler.submit` until it ends."""

    id: int
    tokens: Ints  # the prompt, then what had been generated when the request last lost its row
    prompt_length: int
    sampling: Sampling
    keys: list[bytes]  # one for each full page of `tokens` that the prefix cache may hold
    unscored: int  # the first prompt position still owed a logprob, or `prompt_length`
    arrived: float
    row: int = -1  # -1 while it waits
    preemptions: int = 0
    snapshots_due: tuple[int, ...] = ()  # lengths at which its state is worth keeping
    snapshots_seen: tuple[int, ...] = ()  # lengths at which it has saved or restored one

    @property
    def limit(self) -> int:
        """The most positions ever computed: the last token generated is never fed back."""
        return self.prompt_length + max(self.sampling.max_new_tokens - 1, 0)

    @property
    def wants_scores(self) -> bool:
        return bool(self.sampling.top_logprobs or self.sampling.probe_ids)

    @property
    def reusable_tokens(self) -> int:
        """A prefix hit must stop before the first token whose logits are needed."""
        owes_logprobs = self.unscored < self.prompt_length
        return (self.unscored if owes_logprobs else len(self.tokens)) - 1
