"""A decode server's side of a pair: it holds a request back until its prompt's pages have come."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from redline.engine.core.disagg.connection import MAX_CONNECTING, Connector, PrefillConnection
from redline.engine.core.disagg.messages import (
    KEEP_ALIVE_SECONDS,
    Claim,
    Expired,
    Offer,
    Release,
    Released,
)
from redline.engine.core.disagg.stalls import StallClock
from redline.engine.core.dp_rank import DpRank
from redline.engine.executor.base import Executor
from redline.engine.ipc.link import Watched
from redline.engine.launch import Launch
from redline.scheduler.cache.lending import CachedPrefix
from redline.spec.cost.memory import pages_for
from redline.spec.messages import Bootstrap, Submit
from redline.spec.step import PAGE_TOKENS

_log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 256
_SILENCE_SECONDS = 30.0  # for which a prefill server may be silent while pages here wait for it
_CONNECTING_MS = 5  # the connecting threads cannot wake the step loop, so it looks this often


@dataclass(eq=False)
class _Transfer:
    """One request on its way in: claimed, offered, given pages here, pulled, and then released."""

    request: Submit
    dp_rank: DpRank
    connection: PrefillConnection
    keys: list[bytes]
    deadline: float  # for the offer at first, and for the pull once pages are reserved
    offer: Offer | None = None
    prefix: CachedPrefix | None = None  # the pages that are reserved here
    after_steps: int | None = None  # the pull waits for these steps, which may read the old pages
    is_pulling: bool = False
    is_wanted: bool = True  # if not, it stays only because its pages are still being written

    @property
    def own_pages(self) -> int:
        """The pages that the request needs to start, besides those of the prefix."""
        prompt_tokens = len(self.request.prompt) // 4
        tokens = prompt_tokens + min(self.request.sampling.max_new_tokens, PAGE_TOKENS)
        return pages_for(tokens) - len(self.keys) + self.dp_rank.scheduler.prefixes.state_pages


class DecodeReceiver:
    """Owns the connections to prefill servers, and the requests whose pages have not arrived.

    `EngineCore` passes it every request, and polls it in every turn of the step loop. Pulled pages
    enter the prefix cache only after the prefill server has confirmed that it held them all through
    the read. A request whose claim has expired is computed here, which gives the same bits.
    """

    def __init__(self, launch: Launch, dp_ranks: Sequence[DpRank], executor: Executor) -> None:
        self._executor, self._connector = executor, Connector(launch)
        self._timeout = launch.settings.disaggregation_timeout
        self._workers = len(executor.addresses(0))  # in each DP rank
        self._connections: dict[tuple[str, int], PrefillConnection] = {}
        self._transfers: dict[int, _Transfer] = {}  # by request; each is in one of the next three
        self._claimed: dict[int, _Transfer] = {}  # oldest first
        self._offered = {dp_rank: deque[_Transfer]() for dp_rank in dp_ranks}
        self._reserved: list[_Transfer] = []
        self._stalls = StallClock(self._has_waiting_requests)

    @property
    def watched(self) -> list[Watched]:
        return [each.channel for each in self._connections.values() if each.channel]

    @property
    def is_busy(self) -> bool:
        return bool(self._transfers)

    @property
    def stalled_seconds(self) -> float:
        """Waiting for a prompt to be computed is no stall, since it keeps nobody else waiting."""
        return max(map(self._stalls.seconds, self._offered))

    def submit(self, dp_rank: DpRank, request: Submit) -> None:
        """The last token of a prompt is always computed here, and so is any that must be scored."""
        prefixes, sampling = dp_rank.scheduler.prefixes, request.sampling
        prompt = np.frombuffer(request.prompt, np.int32)
        reusable = prompt[: sampling.prompt_logprobs_from][:-1]
        keys = prefixes.keys_of(reusable, sampling.cache_salt, sampling.images)
        if (
            request.bootstrap is None
            or prefixes.cached_tokens(keys) == len(keys) * PAGE_TOKENS
            or not (connection := self._connection_to(request.bootstrap))
        ):
            dp_rank.submit(request)
            return
        number = request.request
        transfer = _Transfer(request, dp_rank, connection, keys, time.monotonic() + self._timeout)
        self._transfers[number] = self._claimed[number] = transfer
        connection.claims.add(number)
        connection.send(Claim(number, request.bootstrap.room, keys))
        dp_rank.arriving += 1

    def ended(self, request: int) -> None:
        if (transfer := self._transfers.get(request)) and transfer.is_wanted:
            transfer.is_wanted = False
            transfer.dp_rank.arriving -= 1
            if not transfer.is_pulling:
                self._retire(transfer)

    def poll(self) -> int | None:
        """Returns the milliseconds until it must be called again."""
        for connection in self._connections.values():
            for message in connection.take():
                if message.number in connection.claims:
                    self._receive(self._transfers[message.number], message)
        if self._reserved:
            for number, error in self._executor.pulled().items():
                self._pulled(self._transfers[number], error)
        self._expire()
        for address in [address for address, each in self._connections.items() if each.fault]:
            self._disconnect(self._connections.pop(address))
        for dp_rank, offered in self._offered.items():
            while offered and self._reserve(dp_rank, offered[0]):
                offered.popleft()
            self._stalls.seconds(dp_rank)
        for transfer in self._reserved:
            if transfer.after_steps is not None:
                self._start_pull(transfer, transfer.after_steps)
        if self._reserved:
            return 1
        if any(each.channel is None for each in self._connections.values()):
            return _CONNECTING_MS
        return int(1000 * KEEP_ALIVE_SECONDS) if self._transfers else None

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self._connector.close()

    def _has_waiting_requests(self, dp_rank: DpRank) -> bool:
        return (
            not dp_rank.scheduler.idle
            or bool(self._offered[dp_rank])
            or any(each.dp_rank is dp_rank and each.is_wanted for each in self._reserved)
        )

    def _connection_to(self, bootstrap: Bootstrap) -> PrefillConnection | None:
        """None if there are too many already, since clients can name any number of ports."""
        connections, address = self._connections, (bootstrap.host, bootstrap.port)
        if address in connections:
            return connections[address]
        if sum(each.channel is None for each in connections.values()) >= MAX_CONNECTING:
            return None
        if len(connections) >= _MAX_CONNECTIONS:
            idle = [key for key, each in connections.items() if each.channel and not each.claims]
            if not idle:
                return None
            self._disconnect(connections.pop(idle[0]))
        return connections.setdefault(address, self._connector.open(*address))

    def _receive(self, transfer: _Transfer, message: Offer | Released | Expired) -> None:
        connection, prefixes = transfer.connection, transfer.dp_rank.scheduler.prefixes
        if isinstance(message, Expired):
            if transfer.is_wanted:
                _log.warning("A prompt is computed here: its claim on %s expired.", connection.name)
                self._admit(transfer)
        elif isinstance(message, Released):
            if transfer.prefix and transfer.after_steps is None and not transfer.is_pulling:
                prefixes.publish(transfer.keys, transfer.prefix)
                self._admit(transfer)
        elif self._claimed.pop(message.number, None):
            count = message.tokens // PAGE_TOKENS
            if not count:
                self._admit(transfer)
            elif not (
                0 < count <= len(transfer.keys)
                and message.pages.shape == (count + prefixes.state_pages,)
                and 0 <= message.dp_rank < len(connection.addresses)
                and len(connection.addresses[message.dp_rank]) == self._workers
            ):
                connection.fault = "made an offer that does not fit the claim"
            else:
                transfer.offer, transfer.keys = message, transfer.keys[:count]
                self._offered[transfer.dp_rank].append(transfer)

    def _reserve(self, dp_rank: DpRank, transfer: _Transfer) -> bool:
        """Takes pages for an offer, and returns False if it must wait for them.

        It does so only once the request could start, or its pages could be evicted while it waits.
        """
        assert transfer.offer is not None
        if not transfer.is_wanted:
            return True
        scheduler = dp_rank.scheduler
        earlier = [each for each in self._reserved if each.dp_rank is dp_rank]
        pages = len(transfer.offer.pages) + sum(each.own_pages for each in (*earlier, transfer))
        if scheduler.would_admit(1 + len(earlier), pages):
            transfer.prefix = scheduler.prefixes.reserve(transfer.keys)
            transfer.after_steps = scheduler.planned_steps
            transfer.deadline = time.monotonic() + self._timeout
            self._reserved.append(transfer)
            if not transfer.prefix.missing:
                self._admit(transfer)
        elif scheduler.idle and not earlier:  # it fits the cache only without the snapshot
            self._admit(transfer)
        else:
            return False
        return True

    def _start_pull(self, transfer: _Transfer, after_steps: int) -> None:
        offer, prefix = transfer.offer, transfer.prefix
        assert offer is not None and prefix is not None
        if transfer.dp_rank.scheduler.committed_steps >= after_steps:
            transfer.after_steps, transfer.is_pulling = None, True
            pages = offer.pages[-prefix.missing :], prefix.pages[-prefix.missing :]
            addresses = transfer.connection.addresses[offer.dp_rank]
            self._executor.pull(transfer.dp_rank.number, offer.number, addresses, *pages)

    def _pulled(self, transfer: _Transfer, error: str) -> None:
        transfer.is_pulling, connection = False, transfer.connection
        if not transfer.is_wanted:
            self._retire(transfer)
        elif error:  # NIXL's connection is of no more use, and the next request makes a new one
            connection.fault = connection.fault or f"could not be read from: {error}"
        else:
            connection.send(Release(transfer.request.request))

    def _expire(self) -> None:
        now, late = time.monotonic(), f"in {self._timeout:g} s (--disaggregation-timeout)"
        while (oldest := next(iter(self._claimed.values()), None)) and oldest.deadline < now:
            self._fail(oldest, f"did not compute the prompt {late}")
        for transfer in self._reserved:
            connection = transfer.connection
            if transfer.deadline < now:
                connection.fault = connection.fault or f"did not hand the prompt over {late}"
            elif now - (connection.asked_at or now) > _SILENCE_SECONDS:
                connection.fault = connection.fault or f"was silent for {_SILENCE_SECONDS:g} s"

    def _disconnect(self, connection: PrefillConnection) -> None:
        # Another connection may reach the same server by another name, and share its NIXL link.
        is_shared = any(
            each.addresses == connection.addresses for each in self._connections.values()
        )
        if connection.claims or not is_shared:
            for address in (address for dp_rank in connection.addresses for address in dp_rank):
                self._executor.forget(address)
        for transfer in [self._transfers[number] for number in connection.claims]:
            if transfer.is_wanted:
                self._fail(transfer, connection.fault)
        connection.close()

    def _fail(self, transfer: _Transfer, problem: str) -> None:
        number = transfer.request.request
        self.ended(number)
        transfer.dp_rank.fail(number, f"{transfer.connection.name} {problem}", bad_grammar=False)

    def _admit(self, transfer: _Transfer) -> None:
        self.ended(transfer.request.request)
        transfer.dp_rank.submit(transfer.request)

    def _retire(self, transfer: _Transfer) -> None:
        number = transfer.request.request
        del self._transfers[number]
        self._claimed.pop(number, None)
        transfer.connection.claims.remove(number)
        transfer.connection.send(Release(number))  # a second one does no harm
        if transfer.prefix:
            transfer.dp_rank.scheduler.prefixes.release(transfer.prefix)
            self._reserved.remove(transfer)
