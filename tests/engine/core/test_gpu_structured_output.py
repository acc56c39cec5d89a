"""Masks through the whole engine: on the CPU's kernels, on the emulator and on a card."""

import gzip
import json
import re

import pytest

import redline
from redline.engine.core import structured_output
from redline.spec.messages import StartProfile, StopProfile
from tests.engine.test_exactness import assert_same_bits, request
from tests.engine.test_gpu_speculation import gpu  # noqa: F401
from tests.engine.test_hybrid import HYBRID

pytestmark = pytest.mark.usefixtures("full_depth")

# The tiny vocabulary is bytes. The bias makes replies repeat, so that some drafts are right.
A, B = ord("a") - 33, ord("b") - 33
LOOPING = {"temperature": 6.0, "logit_bias": {str(A): 100, str(B): 100}}
SCHEMA = {
    "type": "object",
    "properties": {"s": {"type": "string", "pattern": "^[a-f]{12}$"}, "n": {"enum": [1, 22]}},
    "required": ["s", "n"],
    "additionalProperties": False,
}


def requests_for(pattern, count):
    """In turn: the pattern, no grammar, and the schema."""
    forms = {"regex": pattern}, {"max_new_tokens": 5}, {"json_schema": json.dumps(SCHEMA)}
    return [request(3 + i % 70, 300, LOOPING | forms[i % 3], i) for i in range(count)]


def answers(folder, requests, pattern, **settings):
    prompts, parameters = map(list, zip(*requests, strict=True))
    with redline.Engine(folder, **settings) as engine:
        replies = engine.generate(
            input_ids=prompts, sampling_params=parameters, return_logprob=True, top_logprobs_num=2
        )
    assert all(re.fullmatch(pattern, reply["text"]) for reply in replies[::3])
    for reply in replies[2::3]:
        value = json.loads(reply["text"])
        assert list(value) == ["s", "n"] and value["n"] in (1, 22)
        assert re.fullmatch("[a-f]{12}", value["s"])
    return [reply["meta_info"] for reply in replies]


def check_speculation(folder, pattern, count, settings):
    requests = requests_for(pattern, count)
    off = {"disable_overlap_schedule": True, "speculative_algorithm": "NONE"}
    plain = answers(folder, requests, pattern, **off, **settings)
    for algorithm in "NGRAM", "NEXTN":
        drafting = {"speculative_algorithm": algorithm, "speculative_num_steps": 3}
        drafted = answers(folder, requests, pattern, **drafting, **settings)
        assert_same_bits(drafted, plain, ["output"])
        rates = [reply["spec_accept_rate"] for reply in drafted[::3]]
        assert 0 < sum(rates) < len(rates), algorithm
    return requests, plain


@pytest.mark.slow
def test_constrained_replies_are_valid_and_drafts_change_no_bit(gpu, tiny_model):  # noqa: F811
    count = 6 if gpu["device"] == "cuda" else 2
    check_speculation(tiny_model(HYBRID), "a{5}[0-9]a{2}[ab]", count, gpu)


@pytest.mark.slow
def test_crowds_overlap_and_pacing_change_no_bit(device, tiny_model, monkeypatch):
    """On a card, a step has more reads than one tile."""
    count, pattern = 120 if device == "cuda" else 24, "([ab]{6}[0-9]){3}"
    settings = {"device": device, "context_length": 640, "max_running_requests": count}
    settings["max_total_tokens"] = 131072
    folder = tiny_model(HYBRID)
    requests, plain = check_speculation(folder, pattern, count, settings)
    overlapped = answers(folder, requests, pattern, speculative_algorithm="NONE", **settings)
    assert_same_bits(overlapped, plain, ["output"])
    monkeypatch.setattr(structured_output, "_SECONDS_PER_MASK", -1)
    paced = answers(folder, requests, pattern, speculative_algorithm="NEXTN", **settings)
    assert_same_bits(paced, plain, ["output"])


@pytest.mark.slow
def test_a_profile_holds_the_steps(device, tiny_model, tmp_path):
    path = tmp_path / "steps.trace.json.gz"
    with redline.Engine(tiny_model(HYBRID), device=device, max_total_tokens=8192) as engine:
        assert not engine._run(engine._core.profile(StartProfile(str(tmp_path), str(path))))
        engine.generate("abc", {"max_new_tokens": 3})
        assert not engine._run(engine._core.profile(StopProfile()))
        assert "no profile" in engine._run(engine._core.profile(StopProfile()))
    kinds = {
        event.get("cat") for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    }
    assert ("kernel" if device == "cuda" else "cpu_op") in kinds
