"""The grammars of the core's requests, kept from holding up the step loop.

A request joins the queue only once a thread has compiled its grammar. Its masks are then built
while the forward pass runs. While they are slow, the request is paced: it sits out the steps until
a thread has its next mask ready.
"""

import logging
import os
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from llguidance import LLTokenizer

from redline.engine.errors import log_fault
from redline.engine.launch import Launch, end_ids, tokenizer_folder
from redline.scheduler.plan import MaskedSpan
from redline.scheduler.scheduler import Scheduler
from redline.spec.messages import StepOutputs, Submit
from redline.spec.sampling import mask_words
from redline.spec.step import Ints
from redline.text.matcher import GrammarError, Matcher, read_vocabulary
from redline.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

# Processor time. Most of JSON's masks take tens of microseconds, and a few take milliseconds.
_SECONDS_PER_MASK, _OVERDRAFT_SECONDS = 0.001, 0.025
_BACKGROUND_THREADS = 32
_SPANS_PER_THREAD = 8  # fewer are not worth waking a thread for
_MASK_THREADS = min(os.cpu_count() or 1, 8)


class Vocabulary(NamedTuple):
    size: int
    tokens: LLTokenizer | None
    why_none: str = ""


def load_vocabulary(launch: Launch) -> Vocabulary:
    """At start-up, since it holds the GIL for up to a second."""
    size = launch.shape.vocab
    folder = None if launch.settings.skip_tokenizer_init else tokenizer_folder(launch)
    if folder is None or not (folder / "tokenizer.json").exists():
        return Vocabulary(size, None, "a grammar needs a tokenizer")
    tokenizer = Tokenizer(folder)
    try:
        return Vocabulary(size, read_vocabulary(tokenizer, size, end_ids(launch, tokenizer)))
    except GrammarError as error:
        return Vocabulary(size, None, str(error))


@dataclass(slots=True)
class _Guide:
    matcher: Matcher
    paced: bool = False
    debt: float = 0.0  # the time that its masks have taken beyond their share

    def timed(self, work: Callable[[], object], masks: int = 1) -> None:
        start = time.thread_time()
        work()
        debt = self.debt + time.thread_time() - start - _SECONDS_PER_MASK * masks
        self.paced = debt > (0 if self.paced else _OVERDRAFT_SECONDS)
        self.debt = min(max(debt, 0), _OVERDRAFT_SECONDS)

    def catch_up(self, tokens: Sequence[int]) -> None:
        self.matcher.advance(tokens)
        self.timed(self.matcher.prepare)


class GrammarMasks:
    def __init__(
        self,
        vocabulary: Vocabulary,
        scheduler: Scheduler,
        admit: Callable[[Submit], None],
        fail: Callable[[int, str], None],
    ) -> None:
        """`fail` must end the request, and `forget` it."""
        self._vocabulary, self._scheduler = vocabulary, scheduler
        self._admit, self._fail = admit, fail
        self.requests: dict[int, _Guide] = {}
        self.working: dict[int, Future] = {}  # by request, what a background thread is doing
        self._unadmitted: dict[int, Submit] = {}
        self._background = ThreadPoolExecutor(_BACKGROUND_THREADS, "redline-grammar")
        self._team = ThreadPoolExecutor(_MASK_THREADS, "redline-mask")

    @property
    def compiling(self) -> int:
        return len(self._unadmitted)

    def start(self, order: Submit) -> None:
        if (tokens := self._vocabulary.tokens) is None:
            self._fail(order.request, self._vocabulary.why_none)
            return
        self._unadmitted[order.request] = order
        grammar = order.sampling.grammar
        self.working[order.request] = self._background.submit(Matcher, tokens, grammar)

    def forget(self, request: int) -> None:
        self.requests.pop(request, None)
        self._unadmitted.pop(request, None)
        if work := self.working.pop(request, None):
            work.cancel()

    def poll(self) -> None:
        for request in [request for request, work in self.working.items() if work.done()]:
            self._settle(request)

    def masks(self, spans: Sequence[MaskedSpan], drafts: Ints) -> Ints:
        """Every step before must have been committed. A draw that cannot count may be anything."""
        words = mask_words(self._vocabulary.size)
        masks = np.full((sum(span.reads for span in spans), words), -1, np.int32)
        jobs, first = [], 0
        for request, reads, span in spans:
            if request in self.working:  # it was preempted while paused, and is back already
                self._settle(request)
            if guide := self.requests.get(request):
                tokens = drafts[span, : reads - 1].tolist() if reads > 1 else []
                jobs.append(_Job(request, guide, masks[first : first + reads], tokens))
            first += reads
        shares = min(len(jobs) // _SPANS_PER_THREAD, _MASK_THREADS)
        if shares > 1:
            parts = self._team.map(_fill, [jobs[share::shares] for share in range(shares)])
            failures = [failure for part in parts for failure in part]
        else:
            failures = _fill(jobs)
        for job in jobs:
            if job.guide.paced:
                self._scheduler.pause(job.request)
        for failure in failures:
            self._fail(*failure)
        return masks

    def advance(self, outputs: StepOutputs) -> None:
        for finished in outputs.finished:
            self.forget(finished.request)
        drawn: dict[int, list[int]] = {}
        pairs = zip(array("q", outputs.requests), array("i", outputs.tokens), strict=True)
        for request, token in pairs:
            if request in self.requests:
                drawn.setdefault(request, []).append(token)
        for request, tokens in drawn.items():
            guide = self.requests[request]
            if guide.paced:
                self.working[request] = self._background.submit(guide.catch_up, tokens)
            else:
                guide.matcher.advance(tokens)

    def close(self) -> None:
        for pool in self._background, self._team:
            pool.shutdown(wait=False, cancel_futures=True)

    def _settle(self, request: int) -> None:
        try:
            outcome = self.working.pop(request).result()
        except Exception as error:
            self._fail(request, _blame(error))
            return
        if order := self._unadmitted.pop(request, None):
            self.requests[request] = _Guide(outcome)
            self._admit(order)
        else:
            self._scheduler.resume(request, drafting=not self.requests[request].paced)


class _Job(NamedTuple):
    request: int
    guide: _Guide
    masks: Ints
    drafts: list[int]


def _fill(jobs: Sequence[_Job]) -> list[tuple[int, str]]:
    """Returns the requests that failed, and why."""
    failures = []
    for request, guide, masks, drafts in jobs:
        try:
            guide.timed(partial(guide.matcher.fill, masks, drafts), len(masks))
        except Exception as error:
            masks[:] = -1
            failures.append((request, _blame(error)))
    return failures


def _blame(error: Exception) -> str:
    """Whatever goes wrong with one grammar ends its own request, and not the core."""
    if isinstance(error, GrammarError):
        return str(error)
    log_fault(_log, "A grammar could not be followed", error)
    return "cannot be enforced: the server failed on it"
