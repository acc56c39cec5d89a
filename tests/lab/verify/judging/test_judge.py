"""The standards, on answers that are made up here."""

import json
import random

import pytest
from msgspec.structs import replace
from scipy.stats import binomtest

from redline.lab.client.vocabulary import Vocabulary
from redline.lab.verify.answer import STOPPED, Answer, Call, Token, Transcript
from redline.lab.verify.judging.content import defects
from redline.lab.verify.judging.diff import diff_answers
from redline.lab.verify.judging.judge import Case, Judge
from redline.lab.verify.judging.standard import Standard, measure_noise
from redline.lab.verify.probes import ProbeGenerator
from redline.lab.verify.verdict import upper_bound

EXACT, CONTENT = Standard("exact", ""), Standard("content", "")
CALLING, TELLING, *_ = ProbeGenerator("tools", Vocabulary(), 0).write("agent").probes
[ORDER], [PARCEL] = CALLING.facts, TELLING.facts


def decoded(seed, noise=0.0, noise_seed=0, length=40):
    """A greedy answer whose logits depend on all that it has said, and then on the noise."""
    jitter, tokens = random.Random(noise_seed), []
    for _ in range(length):
        model = random.Random(f"{seed}{[token.name for token in tokens]}")
        logits = {f" w{n}": model.gauss(0, 3) + jitter.gauss(0, noise) for n in range(12)}
        top = tuple(sorted(logits.items(), key=lambda pair: -pair[1])[:5])
        tokens.append(Token(*top[0], top))
    text = "".join(token.name for token in tokens)
    return Answer(asked=length, count=length, text=text, tokens=tokens, finish="length")


def with_token(answer, at, **changes):
    tokens = [
        token._replace(**changes) if n == at else token for n, token in enumerate(answer.tokens)
    ]
    return replace(answer, tokens=tokens)


def said(text="", *calls):
    return Answer(
        asked=64, count=9, text=text, calls=[Call(*each) for each in calls], finish="stop"
    )


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.3])
def test_rounding_of_any_size_is_measured_and_allowed_but_a_wrong_token_is_not(noise):
    references = [decoded(seed) for seed in range(30)]
    contrasts = [diff_answers(each, decoded(n, noise, n)) for n, each in enumerate(references)]
    standard = Standard("margins", "", measure_noise([contrasts]))
    assert noise < standard.noise < 8 * noise and any(each.split for each in contrasts)
    assert not any(map(standard.violation, contrasts))
    for reference in references:
        at = max(
            range(40), key=lambda n: reference.tokens[n].logprob - reference.tokens[n].top[-1][1]
        )
        wrong = with_token(reference, at, name=" zzz")
        assert standard.violation(diff_answers(reference, wrong)) == ("changed-token", at)


def test_a_few_corrupt_answers_do_not_raise_the_noise():
    quiet = [diff_answers(decoded(n, length=8), decoded(n, 0.01, n, 8)) for n in range(20)]
    loud = [diff_answers(decoded(n, length=8), decoded(n, 1, n, 8)) for n in range(6)]
    assert measure_noise([quiet + loud]) < 0.05


def test_exactness_shows_the_first_changed_bit_and_excuses_a_cut():
    rng = random.Random(0)
    for seed in range(25):
        reference, at = decoded(seed, length=20), rng.randrange(20)
        token = reference.tokens[at]
        nudged = with_token(reference, at, logprob=token.logprob * (1 + 2**-52))
        rivalled = with_token(reference, at, top=token.top[:-1])
        for changed in nudged, rivalled:
            assert EXACT.violation(diff_answers(reference, changed)) == ("changed-logprob", at)
        text = reference.text[: rng.randrange(len(reference.text))]
        cut = replace(reference, tokens=reference.tokens[:at], text=text, finish=None, asked=99)
        assert diff_answers(reference, cut).same and diff_answers(cut, reference).same
        assert not diff_answers(reference, replace(cut, finish="stop")).same
        reworded = replace(reference, text=reference.text + "!")
        assert EXACT.violation(diff_answers(reference, reworded)) == ("changed-text", None)


@pytest.mark.parametrize(
    ("probe", "answer", "found"),
    [
        (CALLING, said("", ("find_order", json.dumps({"order": ORDER}))), ""),
        (CALLING, said("", ("find_order", f'{{"order": "{ORDER}"')), "broken-call"),
        (CALLING, said("", ("find_order", json.dumps({"id": ORDER}))), "broken-call"),
        (CALLING, said("", ("delete_all", json.dumps({"order": ORDER}))), "invented-call"),
        (CALLING, said(f"<tool_call>find_order {ORDER}"), "broken-call leaked-markup"),
        (TELLING, said(f"It\u2019s **{PARCEL}** \u2014 voil\u00e0! \U0001f4e6\ufffd"), ""),
        (TELLING, said("It is AAA-12345."), "wrong-fact"),
        (TELLING, said(f"It is {ORDER}."), "lost-fact"),
        (TELLING, said(f"{PARCEL}<\uff5cend\u2581of\u2581sentence\uff5c>"), "leaked-markup"),
        (TELLING, said(PARCEL + "!" * 12), "loop"),
        (TELLING, said(PARCEL + " and so on and on" * 5), "loop"),
        (TELLING, said(f"{PARCEL} \u4e2d\u0436\u6587"), "garbage"),
        (TELLING, said(f"\ufffd {PARCEL}"), "garbage"),
    ],
)
def test_each_kind_of_defect_is_named(probe, answer, found):
    assert defects(probe, answer) == set(found.split())


def content_judge(idle_wrong, defective, rounds=True, prompts=10):
    """Of like prompts, the last are wrong when idle, and the first go wrong under load."""
    judge, generator = Judge(CONTENT), ProbeGenerator("tools", Vocabulary(), 1)
    for number in range(prompts):
        probe = generator.write("agent").probes[1]
        right = said(f"It is {probe.facts[0]}.")
        idle = said("No idea.") if number >= prompts - idle_wrong else right
        judge.add([case := Case(probe, "agent", 0, idle)])
        loaded = [idle] * 4 + [replace(idle, text=idle.text + " Yes.")] * rounds
        for answer in loaded + [said("Hmm.")] * (number < defective):
            judge.entries.append(judge.compare(case, answer, 8))
    return judge


@pytest.mark.parametrize(
    ("setup", "faults", "suspects"),
    [
        ({"idle_wrong": 0, "defective": 3}, 3, 3),
        ({"idle_wrong": 0, "defective": 2}, 0, 2),  # two near ties can happen
        ({"idle_wrong": 0, "defective": 3, "prompts": 4}, 0, 3),  # too few idle answers
        ({"idle_wrong": 0, "defective": 1, "rounds": False}, 1, 1),  # nothing else ever changes
        ({"idle_wrong": 1, "defective": 5}, 0, 0),  # the model does that by itself
        ({"idle_wrong": 1, "defective": 12, "prompts": 14}, 12, 0),  # but not so often
    ],
)
def test_without_logprobs_a_defect_counts_only_if_rounding_is_ruled_out(setup, faults, suspects):
    judge = content_judge(**setup)
    assert (len(judge.faults()), len(judge.suspects())) == (faults, suspects)


@pytest.mark.parametrize(("faults", "trials"), [(0, 1), (0, 47), (3, 96), (95, 96), (96, 96)])
def test_the_bound_is_the_exact_binomial_one(faults, trials):
    interval = binomtest(faults, trials, alternative="less").proportion_ci(0.95)
    assert upper_bound(faults, trials) == pytest.approx(interval.high)


def frames(*events):
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


def chunk(delta, token=None, **more):
    alternatives = [{"token": "x", "logprob": -float("inf")}, {"token": token, "logprob": -0.5}]
    scores = token and {
        "content": [{"token": token, "logprob": -0.5, "top_logprobs": alternatives}]
    }
    return {"choices": [{"delta": delta, "logprobs": scores, **more}]}


def test_a_stream_gives_one_answer_wherever_it_is_cut():
    stream = frames(
        chunk({"reasoning_content": "hm"}, "hm"),
        chunk({"content": "\u00e9 sk-secret-key"}, "\u00e9"),
        chunk({"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": '{"a"'}}]}, "f"),
        chunk({"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]}, "}"),
        chunk({}, finish_reason="tool_calls") | {"usage": {"completion_tokens": 5}},
    )
    tokens = [Token(name, -0.5, ((name, -0.5),)) for name in ("hm", "\u00e9", "f", "}")]
    parts = {"text": "\u00e9 [hidden]", "reasoning": "hm", "calls": [Call("f", '{"a": 1}')]}
    expected = Answer(asked=9, count=5, tokens=tokens, finish="tool_calls", **parts)
    for cut in range(0, len(stream), 7):
        transcript = Transcript(9)
        for part in stream[:cut], stream[cut:]:
            transcript.feed(part, 0)
        transcript.close(1)
        assert transcript.answer(["sk-secret-key"]) == expected


def test_logprobs_that_leave_tokens_out_are_not_trusted():
    transcript = Transcript(9)
    transcript.feed(frames(chunk({"content": "abc"}, "a") | {"usage": {"completion_tokens": 3}}), 0)
    transcript.fail(STOPPED)
    assert transcript.answer() == Answer(asked=9, count=3, text="abc")


def test_a_stream_without_end_is_given_up():
    transcript = Transcript(2)
    transcript.feed(frames(*[chunk({"content": "a"})] * 2000), 0)
    assert "far past its limit" in transcript.answer().error


@pytest.mark.parametrize(
    ("written", "nan"),
    [("NaN", True), ('"nan"', True), ("Infinity", True), ("-Infinity", False), ("-9999.0", False)],
)
def test_only_a_logprob_that_no_probability_has_is_nan(written, nan):
    transcript = Transcript(2)
    transcript.feed(frames(chunk({"content": "a"}, "a")).replace(b"-Infinity", written.encode()), 0)
    assert (transcript.answer().nan, transcript.answer().error) == (nan, None)


@pytest.mark.parametrize(("margin", "faults"), [(0.8, 0), (3.0, 3)])
def test_under_a_wide_tolerance_only_a_plain_tie_excuses_a_defect(margin, faults):
    judge, generator = (
        Judge(Standard("margins", "", noise=1.0)),
        ProbeGenerator("tools", Vocabulary(), 1),
    )
    top = ("right", -0.1), ("wrong", -0.1 - margin)
    for number in range(8):
        probe = generator.write("agent").probes[1]
        idle = replace(said(probe.facts[0]), tokens=[Token(*top[0], top)])
        judge.add([case := Case(probe, "agent", 0, idle)])
        loaded = replace(said("Hmm."), tokens=[Token(*top[1], top)]) if number < 3 else idle
        judge.entries.append(judge.compare(case, loaded, 8))
    assert [fault.kind for fault in judge.faults()] == ["lost-fact"] * faults
