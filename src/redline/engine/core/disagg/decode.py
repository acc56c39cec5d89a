"""A decode server's side: it holds a request back until its prompt's pages have arrived."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from redline.engine.core.disagg.messages import Claim, Offer, Release, Released, terms_of
from redline.engine.core.disagg.source import Source
from redline.engine.core.dp_rank import DpRank
from redline.engine.executor.base import Executor
from redline.engine.ipc.link import Watched
from redline.engine.launch import Launch
from redline.scheduler.cached_prefixes import CachedPrefix
from redline.spec.cost.memory import pages_for
from redline.spec.messages import Submit
from redline.spec.step import PAGE_TOKENS

_CONNECTING_THREADS = 8


@dataclass(eq=False)
class _Ticket:
    """It is claimed; offered; given room; pulled; and released, which the source confirms."""

    order: Submit
    dp_rank: DpRank
    source: Source
    keys: list[bytes]
    offer: Offer | None = None
    prefix: CachedPrefix | None = None
    after_steps: int | None = None  # until the pull starts: steps that may still read its room
    is_pulling: bool = False
    is_wanted: bool = True  # otherwise it stays only because its pages are being written
    deadline: float = 0.0

    @property
    def own_pages(self) -> int:
        """That the request needs besides the bundle's, to start."""
        tokens = len(self.order.prompt) // 4 + min(self.order.sampling.max_new_tokens, PAGE_TOKENS)
        return pages_for(tokens) - len(self.keys) + self.dp_rank.scheduler.prefixes.state_pages


class DecodeReceiver:
    def __init__(self, launch: Launch, dp_ranks: Sequence[DpRank], executor: Executor) -> None:
        self._executor, self._terms = executor, terms_of(launch)
        self._timeout, self._ranks = (
            launch.settings.disaggregation_timeout,
            len(executor.addresses(0)),
        )
        self._threads = ThreadPoolExecutor(_CONNECTING_THREADS, "redline-connect")
        self._sources: dict[tuple[str, int], Source] = {}
        self._tickets: dict[int, _Ticket] = {}
        self._claimed: dict[int, _Ticket] = {}  # oldest first
        self._offered = {dp_rank: deque[_Ticket]() for dp_rank in dp_ranks}
        self._placed: list[_Ticket] = []

    @property
    def watched(self) -> list[Watched]:
        return [source.channel for source in self._sources.values() if source.channel]

    @property
    def is_busy(self) -> bool:
        return bool(self._tickets)

    def submit(self, dp_rank: DpRank, order: Submit) -> None:
        """The last token of a prompt is always computed here, and so is any that must be scored."""
        prefixes, prompt = dp_rank.scheduler.prefixes, np.frombuffer(order.prompt, np.int32)
        keys = prefixes.keys_of(
            prompt[: order.sampling.prompt_logprobs_from][:-1], order.sampling.cache_salt
        )
        if order.bootstrap is None or prefixes.cached_tokens(keys) == len(keys) * PAGE_TOKENS:
            dp_rank.submit(order)
            return
        place = order.bootstrap.host, order.bootstrap.port
        if place not in self._sources:
            self._sources[place] = Source(*place, self._terms, self._threads)
        ticket = _Ticket(order, dp_rank, self._sources[place], keys)
        ticket.deadline = time.monotonic() + self._timeout
        ticket.source.send(Claim(order.request, order.bootstrap.room, keys))
        self._tickets[order.request] = self._claimed[order.request] = ticket
        dp_rank.arriving += 1

    def ended(self, request: int) -> None:
        if (ticket := self._tickets.get(request)) and ticket.is_wanted:
            ticket.is_wanted = False
            ticket.dp_rank.arriving -= 1
            if not ticket.is_pulling:
                self._retire(ticket)

    def poll(self) -> int | None:
        for source in self._sources.values():
            for message in source.take():
                if ticket := self._tickets.get(message.number):
                    self._hear(ticket, source, message)
        if self._placed:
            for number, error in self._executor.pulled().items():
                self._pulled(self._tickets[number], error)
        self._expire()
        for place in [place for place, source in self._sources.items() if source.fault]:
            self._lose(self._sources.pop(place))
        for dp_rank, offered in self._offered.items():
            while offered and self._find_room(dp_rank, offered[0]):
                offered.popleft()
        for ticket in self._placed:
            if ticket.after_steps is not None:
                self._start_pull(ticket, ticket.after_steps)
        connecting = any(source.channel is None for source in self._sources.values())
        return 1 if self._placed or connecting else None

    def close(self) -> None:
        for source in self._sources.values():
            source.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _hear(self, ticket: _Ticket, source: Source, message: Offer | Released) -> None:
        if ticket.source is not source:
            return
        if isinstance(message, Released):
            if ticket.prefix and ticket.after_steps is None and not ticket.is_pulling:
                ticket.dp_rank.scheduler.prefixes.publish(ticket.keys, ticket.prefix)
                self._admit(ticket)
        elif self._claimed.pop(message.number, None):
            count = message.tokens // PAGE_TOKENS
            if not count:
                self._admit(ticket)
            elif not (
                0 < count <= len(ticket.keys)
                and message.pages.shape == (count + ticket.dp_rank.scheduler.prefixes.state_pages,)
                and 0 <= message.cache < len(source.addresses)
                and len(source.addresses[message.cache]) == self._ranks
            ):
                source.fault = "made an offer that does not fit the claim"
            else:
                ticket.offer, ticket.keys = message, ticket.keys[:count]
                self._offered[ticket.dp_rank].append(ticket)

    def _find_room(self, dp_rank: DpRank, ticket: _Ticket) -> bool:
        """Only once the request could start, so that its pages are not evicted while it waits."""
        assert ticket.offer is not None
        if not ticket.is_wanted:
            return True
        scheduler, ahead = (
            dp_rank.scheduler,
            [each for each in self._placed if each.dp_rank is dp_rank],
        )
        pages = len(ticket.offer.pages) + sum(each.own_pages for each in (*ahead, ticket))
        if scheduler.would_admit(1 + len(ahead), pages):
            ticket.prefix = scheduler.prefixes.reserve(ticket.keys)
            ticket.after_steps, ticket.deadline = (
                scheduler.planned_steps,
                time.monotonic() + self._timeout,
            )
            self._placed.append(ticket)
            if not ticket.prefix.missing:
                self._admit(ticket)
        elif scheduler.idle and not ahead:  # it fits the cache only without the snapshot
            self._admit(ticket)
        else:
            return False
        return True

    def _start_pull(self, ticket: _Ticket, after_steps: int) -> None:
        offer, prefix = ticket.offer, ticket.prefix
        assert offer is not None and prefix is not None
        if ticket.dp_rank.scheduler.committed_steps >= after_steps:
            ticket.after_steps, ticket.is_pulling = None, True
            pages = offer.pages[-prefix.missing :], prefix.pages[-prefix.missing :]
            addresses = ticket.source.addresses[offer.cache]
            self._executor.pull(ticket.dp_rank.place.cache, offer.number, addresses, *pages)

    def _pulled(self, ticket: _Ticket, error: str) -> None:
        ticket.is_pulling = False
        if not ticket.is_wanted:
            self._retire(ticket)
        elif error:  # NIXL's connection is of no more use, and the next request makes a new one
            ticket.source.fault = ticket.source.fault or f"could not be read from: {error}"
        else:
            ticket.source.send(Release(ticket.order.request))

    def _expire(self) -> None:
        now, late = time.monotonic(), f"in {self._timeout:g} s (--disaggregation-timeout)"
        while (oldest := next(iter(self._claimed.values()), None)) and oldest.deadline < now:
            self._fail(oldest, f"did not compute the prompt {late}")
        for ticket in self._placed:
            if ticket.deadline < now:
                ticket.source.fault = ticket.source.fault or f"did not hand the prompt over {late}"

    def _lose(self, source: Source) -> None:
        for ticket in [each for each in self._tickets.values() if each.source is source]:
            if ticket.is_wanted:
                self._fail(ticket, source.fault)
        for address in (address for cache in source.addresses for address in cache):
            self._executor.forget(address)
        source.close()

    def _fail(self, ticket: _Ticket, problem: str) -> None:
        self.ended(ticket.order.request)
        ticket.dp_rank.fail(
            ticket.order.request, f"{ticket.source.name} {problem}", bad_grammar=False
        )

    def _admit(self, ticket: _Ticket) -> None:
        self.ended(ticket.order.request)
        ticket.dp_rank.submit(ticket.order)

    def _retire(self, ticket: _Ticket) -> None:
        number = ticket.order.request
        del self._tickets[number]
        self._claimed.pop(number, None)
        ticket.source.send(Release(number))  # a second one does no harm
        if ticket.prefix:
            ticket.dp_rank.scheduler.prefixes.release(ticket.prefix)
            self._placed.remove(ticket)
