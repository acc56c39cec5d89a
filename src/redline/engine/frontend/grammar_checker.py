"""Checks requests' grammars off the event loop, once for each caller who sends one."""

import asyncio
import dataclasses
import os
from collections import Counter, OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from msgspec.structs import replace

from redline.engine.frontend.request_state import RequestState, TextRules
from redline.engine.logs import warn_once
from redline.spec.errors import RequestError
from redline.spec.sampling import GrammarKey
from redline.text.compiling import (
    FULL,
    QUICK,
    SMALL_CHARACTERS,
    Allowance,
    Trial,
    Verdict,
    try_here,
)

_SMALL_THREADS = min(os.cpu_count() or 1, 4)
# How many trials run at once. Slow grammars have their own slot, and keep no other waiting.
_SLOTS = {QUICK: 2, FULL: 1}
_KEPT_CHARACTERS, _ENTRY_CHARACTERS = 2**25, 1024


class GrammarChecker:
    """Owned by one event loop. It remembers verdicts, since agents send the same tools each turn.

    A trial is stopped as soon as no request waits for it any more.
    """

    def __init__(self) -> None:
        self._verdicts: OrderedDict[GrammarKey, Verdict] = OrderedDict()  # least recent first
        self._kept = 0
        self._trials: dict[GrammarKey, asyncio.Task[Verdict]] = {}
        self._waiting: Counter[asyncio.Task[Verdict]] = Counter()
        self._slots = {allowance: asyncio.Semaphore(count) for allowance, count in _SLOTS.items()}
        self._small_threads = ThreadPoolExecutor(_SMALL_THREADS, "redline-grammar")
        self._trial_threads = ThreadPoolExecutor(2 * sum(_SLOTS.values()), "redline-trial")

    async def check(self, sequences: Sequence[RequestState]) -> None:
        """Raises RequestError, or else gives sequences with equal grammars one shared string."""
        # By the id of the rules, which the sequences of one prompt share. The rules are kept too.
        checked: dict[int, tuple[TextRules, TextRules, str]] = {}
        for sequence in sequences:
            if not sequence.sampling.grammar:
                continue
            if id(rules := sequence.rules) not in checked:
                grammar = await self._usable(sequence.sampling.grammar_key, rules)
                checked[id(rules)] = rules, dataclasses.replace(rules, looser_grammar=None), grammar
            _, sequence.rules, grammar = checked[id(rules)]
            sequence.sampling = replace(sequence.sampling, grammar=grammar)

    async def _usable(self, key: GrammarKey, rules: TextRules) -> str:
        """The grammar, or else the first looser one that compiles."""
        first = verdict = await self._verdict(key)
        looser = rules.looser_grammar
        with suppress(RequestError):
            while verdict.fault and looser:
                loop = asyncio.get_running_loop()
                _, grammar, looser = await loop.run_in_executor(self._small_threads, looser)
                verdict = await self._verdict(key._replace(source=grammar))
        if verdict.fault:
            raise RequestError(rules.grammar_field, f"cannot be enforced: {first.fault}")
        if first.fault:
            warn_once(
                "A schema could not be compiled in full, so only a part of it is enforced. With "
                "`strict`, such a request is refused."
            )
        return verdict.grammar

    async def _verdict(self, key: GrammarKey) -> Verdict:
        if verdict := self._verdicts.get(key):
            self._verdicts.move_to_end(key)
            return verdict
        if (trial := self._trials.get(key)) is None:
            trial = self._trials[key] = asyncio.create_task(self._try(key))
        self._waiting[trial] += 1
        try:
            return await asyncio.shield(trial)
        finally:
            self._waiting[trial] -= 1
            if not self._waiting[trial]:
                del self._waiting[trial], self._trials[key]
                trial.cancel()

    async def _try(self, key: GrammarKey) -> Verdict:
        grammar = key.source
        if len(grammar) <= SMALL_CHARACTERS:
            loop = asyncio.get_running_loop()
            verdict = await loop.run_in_executor(self._small_threads, try_here, grammar)
        elif (verdict := await self._try_apart(grammar, QUICK)).needs_more:
            verdict = await self._try_apart(grammar, FULL)
        self._verdicts[key] = verdict
        self._kept += _characters(key, verdict)
        while self._kept > _KEPT_CHARACTERS:
            self._kept -= _characters(*self._verdicts.popitem(last=False))
        return verdict

    async def _try_apart(self, grammar: str, allowance: Allowance) -> Verdict:
        async with self._slots[allowance]:
            trial = Trial(allowance)
            try:
                loop = asyncio.get_running_loop()
                # The shield lets the thread run in any case, since it is what reaps the process.
                return await asyncio.shield(
                    loop.run_in_executor(self._trial_threads, trial.verdict, grammar)
                )
            finally:
                trial.cancel()


def _characters(key: GrammarKey, verdict: Verdict) -> int:
    return len(key.source) + len(verdict.grammar) + len(verdict.fault) + _ENTRY_CHARACTERS
