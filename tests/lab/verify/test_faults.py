"""Faults are planted in an engine, and each must be found. Nothing else may be."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from tests.lab.verify.engine import END, Design, Engine

SERVERS = {
    "exact": Design(exact=True),
    "margins": Design(rounding=0.1),
    "content": Design(rounding=0.1, logprobs=False),
}
every_standard = pytest.mark.parametrize(
    "standard", ["exact", "margins", pytest.param("content", marks=pytest.mark.slow)]
)


def wrong_above(batch):
    def token(engine, row, word):
        return " zzz" if engine.batch > batch and word != END else word

    return token


def one_in(count):
    return lambda engine, row, word: " zzz" if engine.tokens % count == 0 else word


@every_standard
def test_wrong_tokens_above_batch_32_are_found_there_and_only_there(verify, standard):
    design = replace(SERVERS[standard], token=wrong_above(32), info={"graph_buckets": [32, 40]})
    with Engine(design) as engine:
        result = verify(
            engine, "--max-concurrency", 33, "--conversations", 8 if standard == "content" else 1
        )
    assert (result["verdict"], result["standard"]) == ("corrupt", standard)
    assert {finding["batch"] for finding in result["findings"]} == {33}
    assert [bucket["state"] for bucket in result["buckets"]] == ["clean", "corrupt"]
    assert (result["timeouts"], result["errors"], result["peak_batch"]) == (0, 0, 33)


@every_standard
def test_swapped_pages_show_another_conversations_facts(verify, standard):
    with Engine(replace(SERVERS[standard], swaps_pages_from=2)) as engine:
        result = verify(engine, "--buckets", "1,4")
    assert result["verdict"] == "corrupt"
    assert "which only another prompt has" in result["kinds"]["foreign-fact"]["message"]
    assert min(finding["batch"] for finding in result["findings"]) >= 2


@pytest.mark.parametrize(
    ("standard", "flags"), [("exact", ()), ("margins", ("--keep-cache",)), ("content", ())]
)
def test_a_stale_prefix_is_found_even_if_it_spoils_the_reference(verify, standard, flags):
    with Engine(replace(SERVERS[standard], stale_prefix=True)) as engine:
        result = verify(engine, "--max-concurrency", 1, *flags)
    finding = result["kinds"]["foreign-fact"]
    assert finding["batch"] == 1 and finding["task"] in ("twins 2", "long 2")
    assert bool(engine.flushes) == (not flags) == ("cache-kept" not in result["codes"])


@pytest.mark.parametrize("written", [math.nan, pytest.param(None, marks=pytest.mark.slow), "error"])
def test_nan_is_corruption_however_the_server_writes_it(verify, written):
    with Engine(Design(nan_from=2, nan_as=written)) as engine:
        result = verify(engine, "--max-concurrency", 2, "--long-context", 0)
    assert (list(result["kinds"]), result["kinds"]["nan"]["batch"]) == (["nan"], 2)
    assert result["errors"] == 0


@every_standard
def test_a_fault_in_one_token_of_a_thousand_is_found(verify, standard):
    with Engine(replace(SERVERS[standard], token=one_in(1000))) as engine:
        result = verify(
            engine, "--tokens", 10_000, *["--conversations", 8] * (standard == "content")
        )
    assert result["verdict"] == "corrupt"
    assert any("zzz" in f"{each['message']}{each['got']}" for each in result["findings"])


def test_a_fault_in_the_reference_is_counted_once(verify):
    hit = []

    def token(engine, row, word):
        if word == " is" and row.limit > 8 and not hit:
            hit.append(row)
            return " zzz"
        return word

    with Engine(Design(exact=True, token=token)) as engine:
        result = verify(engine)
    [finding] = result["findings"]
    assert (result["corrupted"], finding["batch"], finding["token"]) == (1, 1, 2)
    assert "zzz" in finding["got"] and "zzz" not in finding["expected"]


def test_a_fault_late_in_the_first_long_filler_is_found_by_a_later_one(verify):
    hit = []

    def token(engine, row, word):
        late = row.said == 40 and engine.batch > 1 and row.endless
        if late and len(hit) < 12:  # a filler may be stopped before its fault is read
            hit.append(row)
            return f" zz{len(hit)}"
        return word

    with Engine(Design(exact=True, token=token, info={"graph_buckets": [4]})) as engine:
        result = verify(engine, "--tokens", 20_000)
    finding = result["kinds"]["changed-token"]
    assert finding["token"] == 40 and "token 40 is ' zz" in finding["message"]


@pytest.mark.parametrize(("flags", "declared"), [((), True), (("--exact",), False)])
def test_any_changed_bit_is_corruption_where_the_server_is_held_to_be_exact(
    verify, flags, declared
):
    with Engine(Design(exact=declared, rounding=1e-9)) as engine:
        result = verify(engine, "--max-concurrency", 2, *flags)
    finding = result["kinds"]["changed-logprob"]
    assert (result["standard"], finding["batch"]) == ("exact", 2)
    assert f"token {finding['token']}" in finding["message"]


def test_a_finding_has_the_smallest_batch_and_replays_until_the_fault_is_gone(verify):
    design = Design(exact=True, token=wrong_above(5))
    with Engine(design) as faulty, Engine(Design(exact=True)) as repaired:
        [finding] = verify(faulty, "--max-concurrency", 8)["findings"]
        again = verify(faulty, "--replay", finding["file"], base=[])
        after = verify(repaired, "--replay", finding["file"], "--tokens", 1, base=[])
        short = verify(faulty, "--replay", finding["file"], "--max-concurrency", 5)
    assert finding["batch"] == again["findings"][0]["batch"] == 6
    assert json.loads(Path(finding["file"]).read_text())["format_version"] == 1
    assert (after["verdict"], after["replayed"], repaired.peak) == ("clean", "changed-token", 6)
    assert (short["verdict"], short["untested_buckets"]) == ("inconclusive", [6])


@pytest.mark.parametrize("runs", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_near_ties_raise_no_alarm(verify, runs):
    with Engine(Design(rounding=0.2, shaky=True)) as engine:
        flags = "--long-context", 0, "--buckets", 4
        results = [verify(engine, *flags, "--seed", seed) for seed in range(runs)]
    assert {(each["verdict"], each["standard"]) for each in results} == {("clean", "margins")}
    assert all(0 < each["noise"] <= 0.4 for each in results)
    assert sum(each["compared"] - each["identical"] for each in results) > 10 * runs


def test_what_the_model_also_gets_wrong_when_idle_is_not_corruption(verify):
    design = Design(rounding=0.1, logprobs=False, forgets=lambda prompt: "Track" in prompt)
    with Engine(design, sglang=False) as engine:
        result = verify(engine)
    assert (result["verdict"], result["standard"]) == ("clean", "content")


def test_requests_that_time_out_under_load_are_not_corrupt(verify):
    with Engine(Design(exact=True, hangs=lambda engine: engine.requests > 20)) as engine:
        result = verify(engine, "--request-timeout", 0.2)
    assert (result["verdict"], result["corrupted"], result["errors"]) == ("inconclusive", 0, 0)
    assert result["failures"] == {"timed out after 0.2 s": result["timeouts"]}
    assert 4 in result["untested_buckets"]


def test_a_server_too_slow_for_the_duration_is_inconclusive(verify):
    with Engine(Design(exact=True, step_seconds=0.05, lone_seconds=0.05)) as engine:
        result = verify(engine, "--duration", 1)
    assert (result["verdict"], result["corrupted"], result["errors"]) == ("inconclusive", 0, 0)


def test_many_errors_are_counted_apart_and_never_clean(verify):
    design = Design(
        exact=True, fails=lambda engine: engine.requests > 8 and engine.requests % 4 == 0
    )
    with Engine(design, message="out of memory") as engine:
        result = verify(engine)
    assert (result["verdict"], result["corrupted"], result["timeouts"]) == ("inconclusive", 0, 0)
    assert result["failures"] == {"HTTP 500: out of memory": result["errors"]}
    assert any("That is not corruption" in reason for reason in result["reasons"])


def test_a_fault_is_found_behind_a_proxy_that_buffers(verify):
    with Engine(Design(exact=True, buffers=True, token=wrong_above(1))) as engine:
        result = verify(engine, "--max-concurrency", 2)
    assert result["kinds"]["changed-token"]["batch"] == 2


@pytest.mark.slow
def test_facts_that_hang_on_near_ties_raise_no_alarm_without_logprobs(verify):
    with Engine(Design(rounding=0.3, logprobs=False, shaky=True)) as engine:
        results = [verify(engine, "--tokens", 1000, "--seed", seed) for seed in range(20)]
    assert {(each["standard"], each["corrupted"]) for each in results} == {("content", 0)}
    assert sum("unjudged" in each["codes"] for each in results) > 10
