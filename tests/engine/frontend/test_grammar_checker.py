"""Grammars are tried once, apart from each other, and only while someone waits for them."""

import asyncio
import json
from types import SimpleNamespace

import psutil
import pytest

from redline.engine.frontend import grammar_checker
from redline.engine.frontend.grammar_checker import GrammarChecker
from redline.engine.frontend.request_state import TextRules
from redline.spec.errors import RequestError
from redline.spec.sampling import Sampling
from redline.text import compiling
from redline.text.grammar import Grammar
from redline.text.lark import Spacing
from tests.text.test_compiling import properties


def sequence(kind, text):
    grammar = Grammar(Spacing())
    return with_grammar(grammar.finish(getattr(grammar, kind)(text)))


def with_grammar(source, salt=b""):
    rules = TextRules(grammar_field="field")
    return SimpleNamespace(sampling=Sampling(grammar=source, cache_salt=salt), rules=rules)


def chain(length, name="r"):
    links = "".join(f'{name}{at} ::= "a" {name}{at + 1}\n' for at in range(length))
    return sequence("ebnf", f'root ::= {name}0\n{links}{name}{length} ::= "a"')


@pytest.fixture
def trials(monkeypatch):
    started = []

    class Noted(compiling.Trial):
        def __init__(self, allowance):
            super().__init__(allowance)
            started.append(SimpleNamespace(allowance=allowance, pid=self._child.pid))

    monkeypatch.setattr(grammar_checker, "Trial", Noted)
    return started


@pytest.mark.parametrize("pattern", ["((a{1000}){1000}){1000}", "a{20000}b", "(xy){1000000}"])
def test_a_short_pattern_that_forces_a_vast_text_is_refused(pattern):
    with pytest.raises(RequestError, match=r"field: .*bytes of fixed text"):
        asyncio.run(GrammarChecker().check([sequence("regex", pattern)] * 32))


def test_requests_with_equal_grammars_share_one_trial_and_one_string(trials):
    async def check(calls):
        checker = GrammarChecker()
        await asyncio.gather(*(checker.check(call) for call in calls[:-1]))
        await checker.check(calls[-1])

    calls = [[with_grammar(properties(100))] for _ in range(5)]
    asyncio.run(check(calls))
    assert len(trials) == 1 and len({id(call[0].sampling.grammar) for call in calls}) == 1


def test_callers_share_neither_a_running_trial_nor_its_verdict(monkeypatch):
    tried = []
    monkeypatch.setattr(
        grammar_checker, "try_here", lambda source: tried.append(1) or compiling.try_here(source)
    )
    source = sequence("regex", "a+").sampling.grammar

    async def counts(*waves):
        checker, found = GrammarChecker(), []
        for salts in waves:
            await asyncio.gather(*(checker.check([with_grammar(source, salt)]) for salt in salts))
            found.append(len(tried))
        return found

    assert asyncio.run(counts([b"a", b"b"], [b"a", b"b"], [b"c"])) == [2, 2, 3]


def test_a_long_ebnf_is_converted_by_its_trial():
    valid, broken = chain(300), sequence("ebnf", "root ::= (" + '"a" ' * 2000)
    asyncio.run(GrammarChecker().check([valid]))
    assert "::=" not in json.loads(valid.sampling.grammar)["grammars"][1]["lark_grammar"]
    with pytest.raises(RequestError, match="not valid GBNF"):
        asyncio.run(GrammarChecker().check([broken]))


def test_trials_end_when_their_clients_leave_and_keep_no_small_grammar_waiting(trials):
    async def leave():
        checker = GrammarChecker()
        slow = [asyncio.create_task(checker.check([chain(30000, f"r{at}x")])) for at in range(6)]
        await checker.check([sequence("regex", "a+")])
        assert trials and not any(task.done() for task in slow)
        for task in slow:
            task.cancel()
        await asyncio.gather(*slow, return_exceptions=True)
        abandoned = [trial.pid for trial in trials]
        await checker.check([with_grammar(properties(101))])
        assert len(abandoned) < 6 and len(trials) == len(abandoned) + 1
        async with asyncio.timeout(10):
            while any(map(psutil.pid_exists, abandoned)):
                await asyncio.sleep(0.01)

    asyncio.run(leave())


@pytest.mark.slow
def test_a_grammar_that_outlasts_the_quick_trial_gets_the_full_one(trials, monkeypatch):
    quick, full = compiling.QUICK._replace(cpu_seconds=1), compiling.FULL._replace(cpu_seconds=2)
    monkeypatch.setattr(grammar_checker, "QUICK", quick)
    monkeypatch.setattr(grammar_checker, "FULL", full)
    monkeypatch.setattr(grammar_checker, "_SLOTS", {quick: 1, full: 1})
    with pytest.raises(RequestError, match="takes more than 2 s"):
        asyncio.run(GrammarChecker().check([chain(30000)]))
    assert [trial.allowance for trial in trials] == [quick, full]
