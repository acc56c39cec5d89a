"""The requests that wait for a row, in the order of the policy and in the order of their age."""

import heapq
import itertools
import math
import random
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator

from redline.scheduler.config import Policy
from redline.scheduler.request import Request

# Smaller goes first: the negated priority, the policy's measure, and the ticket.
Rank = tuple[int, float, int]

# Under sjf, each running sequence of a call makes its next one count as this many tokens longer.
_SIBLING_TOKENS = 256


class WaitingQueue:
    """Owns the waiting requests. Only the first sequence of each call competes for a turn.

    When that one leaves, the next gets a new ticket, as if it had just arrived. So a call with
    many sequences takes turns with the others. Under fcfs, every sequence keeps its first ticket.
    """

    def __init__(self, policy: Policy, find_hit: Callable[[Request], int]) -> None:
        """`find_hit` gives the length of a request's cached prefix."""
        self._policy, self._find_hit = policy, find_hit
        self._tickets = itertools.count()
        self._calls: dict[int, OrderedDict[int, Request]] = {}
        self._ranks: dict[Request, Rank] = {}  # for the first of each call
        self._cached: dict[Request, int] = {}  # their prefix hits, when they became first
        # Both heaps may have outdated entries, which are dropped when they reach the top.
        self._by_rank: list[tuple[Rank, int, Request]] = []
        self._by_age: list[tuple[Rank, int, Request]] = []
        self.running = Counter[int]()  # by call; `PrefillPlanner` keeps it
        self.size = self.tokens = self.cached_tokens = 0

    def __contains__(self, request: Request) -> bool:
        return request.id in self._calls.get(request.call, ())

    def add(self, request: Request) -> None:
        request.ticket = next(self._tickets)
        if len(self._insert(request)) == 1:
            self._compete(request)

    def put_back(self, request: Request) -> None:
        """Makes it the first of its call again, with the ticket that it had."""
        waiting = self._insert(request)
        self._stand_down(next(iter(waiting.values())))
        waiting.move_to_end(request.id, last=False)
        self._compete(request)

    def remove(self, request: Request) -> None:
        waiting = self._calls[request.call]
        del waiting[request.id]
        self.size, self.tokens = self.size - 1, self.tokens - len(request.tokens)
        if not waiting:
            del self._calls[request.call]
        if self._stand_down(request) and waiting:
            following = next(iter(waiting.values()))
            if self._policy != "fcfs":
                following.ticket = next(self._tickets)
            self._compete(following)
        if len(self._by_rank) + len(self._by_age) > 4 * len(self._ranks) + 16:
            self._rebuild()

    def rank_again(self, call: int) -> None:
        """Another of the call's sequences has computed its prompt, which the next may share."""
        if waiting := self._calls.get(call):
            self._stand_down(first := next(iter(waiting.values())))
            self._compete(first)

    def best(self) -> tuple[Rank, Request] | None:
        heap = self._by_rank
        while heap and self._ranks.get(heap[0][2]) is not heap[0][0]:
            heapq.heappop(heap)
        return (heap[0][0], heap[0][2]) if heap else None

    def oldest(self) -> Request | None:
        """The one that has waited longest, among those of the highest priority."""
        heap = self._by_age
        while heap and not (heap[0][2] in self._ranks and heap[0][0] == age_of(heap[0][2])):
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    def firsts(self) -> Iterator[Request]:
        """The first sequence of each call, roughly by age."""
        return iter(self._ranks)

    def rank(self, request: Request, done: int) -> Rank:
        """`done` is how many of its tokens need no more computing."""
        measure: float = 0
        if self._policy == "sjf":
            siblings = self.running[request.call] - (request.row >= 0)
            measure = len(request.tokens) - done + _SIBLING_TOKENS * siblings
        elif self._policy == "lpm":
            measure = -done
        elif self._policy == "lof":
            measure = -request.sampling.max_new_tokens
        elif self._policy == "random":
            measure = random.Random(request.id).random()
        # A stream that was preempted is resumed first, unless others of its call still run. So is
        # a request whose prefix was just fetched, or those that overtake it could evict that again.
        is_resuming = request.has_fetched or len(request.tokens) > request.prompt_length
        if is_resuming and not self.running[request.call]:
            measure = -math.inf
        return -request.sampling.priority, measure, request.ticket

    def _insert(self, request: Request) -> OrderedDict[int, Request]:
        waiting = self._calls.setdefault(request.call, OrderedDict())
        waiting[request.id] = request
        self.size, self.tokens = self.size + 1, self.tokens + len(request.tokens)
        return waiting

    def _compete(self, request: Request) -> None:
        done = self._cached[request] = self._find_hit(request)
        self.cached_tokens += done
        rank = self._ranks[request] = self.rank(request, done)
        entry = next(self._tickets)  # unique, so that requests are never compared
        heapq.heappush(self._by_rank, (rank, entry, request))
        heapq.heappush(self._by_age, (age_of(request), entry, request))

    def _stand_down(self, request: Request) -> bool:
        """Returns whether it was the first of its call."""
        self.cached_tokens -= self._cached.pop(request, 0)
        return self._ranks.pop(request, None) is not None

    def _rebuild(self) -> None:
        """Drops the outdated entries, which would keep their requests' tokens in memory."""
        entries = [(rank, next(self._tickets), request) for request, rank in self._ranks.items()]
        self._by_rank = sorted(entries)
        self._by_age = sorted((age_of(request), entry, request) for _, entry, request in entries)


def age_of(request: Request) -> Rank:
    return -request.sampling.priority, 0, request.ticket
