"""What the scheduler keeps of a request whether or not it holds a row."""

from dataclasses import dataclass, field
from typing import Literal

from redline.spec.sampling import Sampling
from redline.spec.step import Ints, no_ints


@dataclass(eq=False, slots=True)
class CacheUse:
    """What `PrefixCache` notes about a request at each admission. Positions are in tokens."""

    cached: int = 0  # where its first chunk starts
    from_tiers: tuple[int, int] = 0, 0  # how much of that came from the host, and from the disk
    due: dict[int, int] = field(default_factory=dict)  # where to save its state, and the `Worth`
    spare: Ints = field(default_factory=no_ints)  # pages that it holds for the snapshot at its end
    # It holds these snapshots until its first token, since none may be copied to the host before.
    unconfirmed: Ints = field(default_factory=no_ints)
    snapshots: list[bytes] = field(default_factory=list)  # the prefixes that it saved or restored
    guesses: list[bytes] = field(default_factory=list)  # those that it saved as a `Worth.GUESS`
    ends: tuple[bytes, ...] = ()  # those that its next turn may start from
    fallbacks: tuple[bytes, ...] = ()  # earlier turns' ends that an edit may start from
    replaces: list[bytes] = field(default_factory=list)  # the other snapshots of its previous turn


_UNUSED = CacheUse()  # all requests share it until their first admission, and none changes it


@dataclass(eq=False, slots=True)
class Request:
    """One sequence in the core, from `Scheduler.submit` until it ends."""

    id: int
    call: int  # the sequences of one call share their turns in the queue
    tokens: Ints  # the prompt, then what had been generated when the request last lost its row
    prompt_length: int
    sampling: Sampling
    keys: list[bytes]  # one for each full page of `tokens` that the prefix cache may hold
    unscored: int  # the first prompt position still owed a logprob, or `prompt_length`
    arrived: float
    row: int = -1  # -1 while it waits
    preemptions: int = 0
    computed: int = 0  # the positions that it had when it last lost its row
    ticket: int = 0  # its place in the order of age, which `WaitingQueue` gives it
    use: CacheUse = _UNUSED
    unlikely_from: int | None = None  # its pages from this position on are evicted early
    fetched: dict[bytes, Literal["host", "disk"]] = field(default_factory=dict)  # by page
    has_fetched: bool = False  # its turn came, and it waited for a fetch instead of starting
    skips_disk: bool = False  # the disk was too slow for it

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
