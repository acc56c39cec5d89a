"""A prefill server's side: it lends cached prompts to the decode servers that claim them."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from redline.engine.core.disagg.messages import (
    MESSAGE_BYTES,
    Claim,
    Greeting,
    Offer,
    Release,
    Released,
    ToPrefill,
    terms_of,
)
from redline.engine.core.dp_rank import DpRank
from redline.engine.executor.base import Executor
from redline.engine.ipc.framing import Decoder
from redline.engine.ipc.link import Channel, Watched
from redline.engine.ipc.listener import Listener
from redline.engine.launch import Launch
from redline.scheduler.cached_prefixes import CachedPrefix
from redline.spec.messages import Submit

_REMEMBERED_ROOMS = 65536  # a claim may come after its request has ended


class _Loan(NamedTuple):
    dp_rank: DpRank
    prefix: CachedPrefix
    after_steps: int


_Key = tuple[Channel, int]


class PrefillSender:
    def __init__(
        self, launch: Launch, dp_ranks: Sequence[DpRank], executor: Executor, listener: Listener
    ) -> None:
        self._dp_ranks, self._listener = dp_ranks, listener
        addresses = [executor.addresses(cache) for cache in range(len(dp_ranks))]
        self._greeting = Greeting(terms_of(launch), addresses)
        self._callers: list[Channel] = []
        self._room_of: dict[int, int] = {}  # by request
        self._running: Counter[int] = Counter()  # by room
        self._ended: OrderedDict[int, None] = OrderedDict()
        self._waiting: dict[_Key, Claim] = {}
        self._loans: dict[_Key, _Loan] = {}
        self._unoffered: set[_Key] = set()
        self._has_news = False  # a waiting claim may have come due

    @property
    def watched(self) -> list[Watched]:
        return [self._listener, *self._callers]

    @property
    def is_busy(self) -> bool:
        return bool(self._loans)

    def submit(self, dp_rank: DpRank, order: Submit) -> None:
        if order.bootstrap:
            self._room_of[order.request] = order.bootstrap.room
            self._running[order.bootstrap.room] += 1
        dp_rank.submit(order)

    def ended(self, request: int) -> None:
        """However it ended. What it did not get to, the decode server computes."""
        if (room := self._room_of.pop(request, None)) is None:
            return
        self._running[room] -= 1
        if not self._running[room]:
            del self._running[room]
        self._ended[room], self._has_news = None, True
        if len(self._ended) > _REMEMBERED_ROOMS:
            self._ended.popitem(last=False)

    def poll(self) -> int | None:
        """Call it before a step is planned, which could evict the pages of a request just ended."""
        for connection in self._listener.take():
            self._callers.append(Channel(connection, Decoder(ToPrefill, MESSAGE_BYTES)))
            self._callers[-1].send(self._greeting)
        for caller in [caller for caller in self._callers if caller.has_input]:
            self._hear(caller)
        if self._has_news:
            self._has_news = False
            for key, claim in list(self._waiting.items()):
                if claim.room in self._ended and claim.room not in self._running:
                    self._lend(key, self._waiting.pop(key))
        for key in list(self._unoffered):
            dp_rank, prefix, after_steps = self._loans[key]
            if dp_rank.scheduler.committed_steps >= after_steps:
                self._unoffered.remove(key)
                key[0].send(Offer(key[1], dp_rank.place.cache, prefix.tokens, prefix.pages))
        return None

    def close(self) -> None:
        for caller in self._callers:
            caller.close()

    def _hear(self, caller: Channel) -> None:
        for message in caller.take():
            self._drop((caller, message.number))
            if isinstance(message, Release):
                caller.send(Released(message.number))
            else:
                self._waiting[caller, message.number], self._has_news = message, True
        if caller.fault:
            for key in [key for key in (*self._waiting, *self._loans) if key[0] is caller]:
                self._drop(key)
            self._callers.remove(caller)
            caller.close()

    def _lend(self, key: _Key, claim: Claim) -> None:
        dp_rank = max(
            self._dp_ranks, key=lambda each: each.scheduler.prefixes.cached_tokens(claim.keys)
        )
        prefix = dp_rank.scheduler.prefixes.lend(claim.keys)
        written = min(
            dp_rank.scheduler.prefixes.written_after(prefix), dp_rank.scheduler.planned_steps
        )
        self._loans[key] = _Loan(dp_rank, prefix, written)
        self._unoffered.add(key)

    def _drop(self, key: _Key) -> None:
        self._waiting.pop(key, None)
        self._unoffered.discard(key)
        if loan := self._loans.pop(key, None):
            loan.dp_rank.scheduler.prefixes.release(loan.prefix)
