import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from benchmarks.harness.shapes import HYBRID, random_shape
from redline.spec.cost.memory import GIB, declared_weight_bytes
from redline.spec.errors import CheckpointError, SettingError
from redline.spec.settings.resolve import resolve
from tests.spec.settings.test_resolve import LARGE_FP8, machine

QWEN = random_shape("nvfp4", HYBRID)
NONE = {"speculative_algorithm": "NONE"}


def choice(shape, gib=140, stored_bytes=lambda _: None, **asked):
    settings, loaded = resolve(asked, shape, machine(int(gib * GIB)), stored_bytes=stored_bytes)
    algorithm = settings.speculative_algorithm
    assert (loaded.uses_draft_head, bool(loaded.drafts)) == (algorithm == "NEXTN", bool(algorithm))
    return algorithm, settings.origins["speculative_algorithm"]


def test_the_default_is_the_head_with_its_cost_or_else_ngrams():
    algorithm, origin = choice(QWEN)
    assert (algorithm, origin.source) == ("NEXTN", "derived")
    # One more layer of two KV heads of 256 values, in FP8.
    assert "GiB, and 1024 bytes for each cached token" in origin.reason
    assert choice(QWEN, speculative_algorithm="NEXTN")[1].reason == origin.reason
    algorithm, origin = choice(LARGE_FP8)
    assert (algorithm, origin.reason) == ("NGRAM", "the model has no MTP head")
    assert choice(QWEN, **NONE)[0] is None


def test_the_head_yields_to_the_context_unless_it_was_asked_for():
    gib = next(g / 2 for g in range(140, 280) if choice_or_none(g / 2) == "NEXTN") - 0.5
    algorithm, origin = choice(QWEN, gib)
    assert (algorithm, origin.source) == ("NGRAM", "limited")
    assert "--context-length would fall from 262144" in origin.reason
    assert choice(QWEN, gib, speculative_algorithm="NEXTN")[0] == "NEXTN"
    assert choice(QWEN, gib, context_length=100_000)[0] == "NEXTN"


def choice_or_none(gib):
    try:
        return choice(QWEN, gib)[0]
    except SettingError:
        return None


def test_a_head_that_cannot_be_loaded_stops_only_those_who_asked_for_it():
    def stored_bytes(shape):
        if shape.uses_draft_head:
            raise CheckpointError("tensor mtp.fc.weight is missing")
        return declared_weight_bytes(shape)

    algorithm, origin = choice(QWEN, stored_bytes=stored_bytes)
    assert algorithm == "NGRAM" and "mtp.fc.weight is missing" in origin.reason
    with pytest.raises(CheckpointError, match="is missing"):
        choice(QWEN, stored_bytes=stored_bytes, speculative_algorithm="NEXTN")


@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_servers_that_share_pages_get_the_same_default_whatever_their_memory(mode):
    assert {choice(QWEN, gib, disaggregation_mode=mode)[0] for gib in (84, 140)} == {"NGRAM"}


def test_a_half_of_a_pair_keeps_ngrams_where_one_server_would_keep_its_sizes():
    most = resolve(NONE, QWEN, machine(84 * GIB))[0].max_total_tokens
    assert choice(QWEN, 84, max_total_tokens=most)[0] is None
    assert choice(QWEN, 84, max_total_tokens=most, disaggregation_mode="decode")[0] == "NGRAM"


def test_opportunistic_routing_gets_drafts_only_if_asked():
    algorithm, origin = choice(QWEN, oea_baseline=2)
    assert algorithm is None and "--oea-baseline" in origin.reason
    assert choice(QWEN, oea_baseline=2, speculative_algorithm="NGRAM")[0] == "NGRAM"


@hypothesis_settings(max_examples=60, deadline=None, derandomize=True)
@given(
    gib=st.floats(72, 96),
    asked=st.fixed_dictionaries(
        {},
        optional={
            "context_length": st.integers(1000, 262144),
            "max_running_requests": st.integers(1, 100),
            "max_total_tokens": st.integers(7000, 500_000),
        },
    ),
)
def test_what_was_granted_without_speculation_is_granted_by_default(gib, asked):
    hardware = machine(int(gib * GIB))
    try:
        plain, _ = resolve(asked | NONE, QWEN, hardware)
    except SettingError:
        return
    default, _ = resolve(asked, QWEN, hardware)
    for name, value in asked.items():
        assert getattr(default, name) == value or getattr(plain, name) != value
