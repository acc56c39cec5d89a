"""Builds the token masks of requests with grammars, without holding up the step loop.

A grammar is compiled once, on a thread, for all of one caller's requests that have it, and they
join the queue when it is ready. A request gets its own matcher when it first runs. Its masks are
then built while the forward pass runs. While they are slow, the request is paced: it sits out the
steps until a thread has its next mask ready.
"""

import logging
import os
import resource
import time
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from llguidance import LLTokenizer
from msgspec.structs import replace

from redline.engine.errors import log_fault
from redline.engine.launch import Launch, end_ids, tokenizer_folder
from redline.scheduler.plan import MaskedSpan
from redline.scheduler.request import Request
from redline.scheduler.scheduler import Scheduler
from redline.spec.messages import StepOutputs, Submit
from redline.spec.sampling import GrammarKey, mask_words
from redline.spec.step import Ints, Masks
from redline.text.matcher import GrammarError, Matcher, read_vocabulary
from redline.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

# In CPU time. Most of JSON's masks take tens of microseconds, and a few take milliseconds.
_SECONDS_PER_MASK, _OVERDRAFT_SECONDS = 0.001, 0.025
# A mask that takes the first stalls its step. After the second in all, a step builds no more.
_STALL_SECONDS, _MAX_STALL_SECONDS = 0.05, 0.5
_MAX_COMPILED_BYTES = 2**28  # of the grammars in use; beyond it, new ones wait to be compiled
_MAX_MATCHER_BYTES = 2**29  # that the matchers of all running requests may grow by
# Grammars without a request stay compiled for their agents' next turns, up to these limits.
_UNUSED_GRAMMARS, _UNUSED_BYTES, _UNUSED_GRAMMAR_BYTES = 1024, 2**27, 2**23
_SPANS_PER_THREAD = 8  # fewer are not worth waking a thread for
_MASK_THREADS = min(os.cpu_count() or 1, 8)
# Small grammars and large ones have threads of their own, so that slow ones keep no other waiting.
_LARGE_CHARACTERS, _COMPILE_THREADS = 2**18, {False: 3, True: 1}
_SLOW_MASK_THREADS = max(_MASK_THREADS // 2, 2)


class Vocabulary(NamedTuple):
    size: int
    tokens: LLTokenizer | None
    why_none: str = ""


def load_vocabulary(launch: Launch) -> Vocabulary:
    """This holds the GIL for up to a second, so it is done at start-up."""
    size = launch.shape.vocab
    folder = None if launch.settings.skip_tokenizer_init else tokenizer_folder(launch)
    if folder is None or not (folder / "tokenizer.json").exists():
        return Vocabulary(size, None, "a grammar needs a tokenizer")
    tokenizer = Tokenizer(folder)
    try:
        return Vocabulary(size, read_vocabulary(tokenizer, size, end_ids(launch, tokenizer)))
    except GrammarError as error:
        return Vocabulary(size, None, str(error))


def _touched_bytes() -> int:
    """The fresh memory that this thread has touched so far. llguidance does not report its own."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize()


@dataclass(slots=True, eq=False)
class _Grammar:
    key: GrammarKey
    users: int = 0
    waiting: dict[int, Submit] = field(default_factory=dict)  # by request, until it is compiled
    start: Matcher | None = None  # before the first token; each request runs on a copy
    nbytes: int = 0

    @property
    def is_large(self) -> bool:
        return len(self.key.source) > _LARGE_CHARACTERS

    def compile(self, vocabulary: LLTokenizer) -> tuple[Matcher, int]:
        """Returns `start` and `nbytes`, for the step loop to set."""
        source, before = self.key.source, _touched_bytes()
        return Matcher(vocabulary, source), len(source) + _touched_bytes() - before


@dataclass(slots=True)
class _RequestGrammar:
    """One request's place in its grammar, and what its masks have cost."""

    grammar: _Grammar
    min_tokens: int = 0
    stop_ids: tuple[int, ...] = ()
    own: Matcher | None = None
    paced: bool = False
    excess: float = 0.0  # the time that its last mask took beyond its share
    debt: float = 0.0  # the same, summed over its recent masks
    nbytes: int = 0

    @property
    def matcher(self) -> Matcher:
        if self.own is None:
            assert self.grammar.start is not None
            self.own = self.grammar.start.copy(self.min_tokens, self.stop_ids)
        return self.own

    def measured_masks(self, drafts: Sequence[int]) -> list[bytes]:
        start, touched = time.thread_time(), _touched_bytes()
        try:
            masks = self.matcher.masks(drafts)
        finally:
            self.nbytes += _touched_bytes() - touched
            self.excess = time.thread_time() - start - _SECONDS_PER_MASK * (1 + len(drafts))
        debt = self.debt + self.excess
        self.paced = debt > (0 if self.paced else _OVERDRAFT_SECONDS)
        self.debt = min(max(debt, 0), _OVERDRAFT_SECONDS)
        return masks

    def catch_up(self, tokens: Sequence[int]) -> None:
        """Leaves the next mask ready in the matcher."""
        self.matcher.advance(tokens)
        self.measured_masks(())


class _Job(NamedTuple):
    request: int
    state: _RequestGrammar
    first_read: int
    drafts: list[int]


class GrammarMasks:
    """Owns the grammars of one DP rank's requests. Only the step loop calls it.

    Whatever goes wrong with a grammar ends the requests that have it, and no other. Pacing and
    suspending a request change when its tokens come, and never which.
    """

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
        self._anything = b"\xff" * 4 * mask_words(vocabulary.size)  # the mask that allows all
        self.requests: dict[int, _RequestGrammar] = {}
        self._started: dict[int, _RequestGrammar] = {}  # those that have had a mask
        self._grammars: dict[GrammarKey, _Grammar] = {}
        self._unused: OrderedDict[GrammarKey, int] = OrderedDict()  # their bytes, oldest first
        self._uncompiled: dict[bool, dict[_Grammar, None]] = {False: {}, True: {}}  # by `is_large`
        self._compiled_bytes = 0
        self._compiling: dict[_Grammar, Future[tuple[Matcher, int]]] = {}
        self._slow_masks: dict[int, Future[None]] = {}
        self._waiting = 0  # requests whose grammars are not compiled yet
        self._suspended: dict[int, Request] = {}  # out of the scheduler until their masks are ready
        self._compilers = ThreadPoolExecutor(sum(_COMPILE_THREADS.values()), "redline-grammar")
        self._background = ThreadPoolExecutor(_SLOW_MASK_THREADS, "redline-slow-mask")
        self._foreground = ThreadPoolExecutor(_MASK_THREADS, "redline-mask")

    @property
    def is_working(self) -> bool:
        """Whether a thread has work that `poll` must collect."""
        return bool(self._compiling or self._slow_masks)

    @property
    def held_back(self) -> int:
        """How many requests wait here rather than in the scheduler's queue."""
        return len(self._suspended) + self._waiting

    def start(self, submit: Submit) -> None:
        if self._vocabulary.tokens is None:
            self._fail(submit.request, self._vocabulary.why_none)
            return
        key = submit.sampling.grammar_key
        if (grammar := self._grammars.get(key)) is None:
            grammar = self._grammars[key] = _Grammar(key)
            self._uncompiled[grammar.is_large][grammar] = None
        self._compiled_bytes += self._unused.pop(key, 0)
        grammar.users += 1
        asked = submit.sampling
        self.requests[submit.request] = _RequestGrammar(
            grammar, asked.min_new_tokens, asked.stop_ids
        )
        # The scheduler and the workers need to know only that there is a grammar. Its masks enforce
        # the minimum, since the sampler's own ban could leave no token at the grammar's end.
        submit = replace(submit, sampling=replace(asked, grammar="compiled", min_new_tokens=0))
        if grammar.start:
            self._admit(submit)
        else:
            grammar.waiting[submit.request] = submit
            self._waiting += 1
            self._compile_more()

    def forget(self, request: int) -> None:
        if (state := self.requests.pop(request, None)) is None:
            return
        self._started.pop(request, None)
        self._suspended.pop(request, None)
        if work := self._slow_masks.pop(request, None):
            work.cancel()
        grammar = state.grammar
        self._waiting -= grammar.waiting.pop(request, None) is not None
        grammar.users -= 1
        if not grammar.users:
            self._retire(grammar)

    def poll(self) -> None:
        for grammar in [grammar for grammar, work in self._compiling.items() if work.done()]:
            self._finish_compiling(grammar, self._compiling.pop(grammar))
            self._compile_more()
        for request in [request for request, work in self._slow_masks.items() if work.done()]:
            self._settle(request)

    def masks(self, spans: Sequence[MaskedSpan], drafts: Ints) -> Masks:
        """Returns a mask for each masked read of a step. All earlier steps must be committed.

        A read that follows a forbidden draft, or whose request has ended or is suspended, may
        sample any token, which is then dropped.
        """
        jobs, first, drafted = [], 0, drafts.tolist()
        for request, reads, span in spans:
            # It may have been preempted while it was paused, and be back already.
            if (work := self._slow_masks.get(request)) and work.done():
                self._settle(request)
            if request in self._slow_masks:
                self._suspended[request] = self._scheduler.suspend(request)
            elif state := self.requests.get(request):
                self._started[request] = state
                jobs.append(
                    _Job(request, state, first, drafted[span][: reads - 1] if reads > 1 else [])
                )
            first += reads
        shares = min(len(jobs) // _SPANS_PER_THREAD, _MASK_THREADS)
        if shares > 1:
            parts = self._foreground.map(_build, [jobs[share::shares] for share in range(shares)])
            built = {request: outcome for part in parts for request, outcome in part.items()}
        else:
            built = _build(jobs)
        distinct, numbers = {self._anything: 0}, [0] * first
        for request, state, first_read, _ in jobs:
            if (outcome := built.get(request)) is None:
                state.paced = True
                self._suspended[request] = self._scheduler.suspend(request)
                self._slow_masks[request] = self._background.submit(state.catch_up, ())
            elif isinstance(outcome, str):
                self._fail(request, outcome)
            else:
                for read, mask in enumerate(outcome, first_read):
                    numbers[read] = distinct.setdefault(mask, len(distinct))
                if state.paced:
                    self._scheduler.pause(request)
        self._limit_memory()
        words = mask_words(self._vocabulary.size)
        rows = np.stack([np.frombuffer(mask, np.int32, words) for mask in distinct])
        return Masks(rows, np.array(numbers, np.int32))

    def advance(self, outputs: StepOutputs) -> None:
        """Moves each matcher past the tokens of a committed step."""
        for finished in outputs.finished:
            self.forget(finished.request)
        sampled: dict[int, list[int]] = {}
        pairs = zip(array("q", outputs.requests), array("i", outputs.tokens), strict=True)
        for request, token in pairs:
            if request in self._started:
                sampled.setdefault(request, []).append(token)
        for request, tokens in sampled.items():
            state = self._started[request]
            if state.paced:
                self._slow_masks[request] = self._background.submit(state.catch_up, tokens)
            else:
                state.matcher.advance(tokens)

    def close(self) -> None:
        for pool in self._compilers, self._background, self._foreground:
            pool.shutdown(wait=False, cancel_futures=True)

    def _settle(self, request: int) -> None:
        if error := self._slow_masks.pop(request).exception():
            self._fail(request, _blame(error))
        elif suspended := self._suspended.pop(request, None):
            self._scheduler.requeue(suspended)
        else:
            self._scheduler.resume(request, drafting=not self.requests[request].paced)

    def _compile_more(self) -> None:
        assert self._vocabulary.tokens is not None
        for is_large, queue in self._uncompiled.items():
            busy = sum(grammar.is_large == is_large for grammar in self._compiling)
            if self._compiled_bytes <= _MAX_COMPILED_BYTES:
                for grammar in list(islice(queue, _COMPILE_THREADS[is_large] - busy)):
                    del queue[grammar]
                    work = self._compilers.submit(grammar.compile, self._vocabulary.tokens)
                    self._compiling[grammar] = work

    def _finish_compiling(self, grammar: _Grammar, work: Future[tuple[Matcher, int]]) -> None:
        if error := work.exception():
            fault = _blame(error)
            for request in list(grammar.waiting):
                self._fail(request, fault)
        elif grammar.users:
            grammar.start, grammar.nbytes = work.result()
            self._compiled_bytes += grammar.nbytes
            waiting, grammar.waiting = grammar.waiting, {}
            self._waiting -= len(waiting)
            for submit in waiting.values():
                self._admit(submit)

    def _retire(self, grammar: _Grammar) -> None:
        """Called when its last request has ended. A thread that still compiles it runs on."""
        self._uncompiled[grammar.is_large].pop(grammar, None)
        self._compiled_bytes -= grammar.nbytes
        if grammar.start is None or grammar.nbytes > _UNUSED_GRAMMAR_BYTES:
            del self._grammars[grammar.key]
        else:
            unused = self._unused
            unused[grammar.key] = grammar.nbytes
            while len(unused) > _UNUSED_GRAMMARS or sum(unused.values()) > _UNUSED_BYTES:
                del self._grammars[unused.popitem(last=False)[0]]
        self._compile_more()

    def _limit_memory(self) -> None:
        started = self._started
        while sum(state.nbytes for state in started.values()) > _MAX_MATCHER_BYTES:
            largest = max(started, key=lambda request: started[request].nbytes)
            self._fail(largest, "cannot be enforced: following it takes too much memory")


def _build(jobs: Sequence[_Job]) -> dict[int, list[bytes] | str]:
    """Returns each request's masks, or its fault. A request that was put off is left out.

    A mask cannot be interrupted. But once one has been slow, the other requests with the same
    grammar are put off, since theirs are likely to be slow as well.
    """
    built: dict[int, list[bytes] | str] = {}
    slow_grammars, stalled = set(), 0.0
    for request, state, _, drafts in jobs:
        suspect = state.grammar in slow_grammars or stalled > _MAX_STALL_SECONDS
        if suspect and not state.paced:  # a paced request's mask is ready
            continue
        try:
            built[request] = state.measured_masks(drafts)
        except Exception as error:
            built[request] = _blame(error)
        if state.excess > _STALL_SECONDS:
            slow_grammars.add(state.grammar)
            stalled += state.excess
    return built


def _blame(error: BaseException) -> str:
    """Words a grammar's failure for its client."""
    if isinstance(error, GrammarError):
        return str(error)
    log_fault(_log, "A grammar could not be followed", error)
    return "cannot be enforced: the server failed on it"
