import random

import numpy as np
import pytest
from pytest import approx

from redline.lab.bench.metrics import measure, request_details
from redline.lab.bench.timeline import Timeline, most_at_once
from tests.lab.runs import outcome, record_of, simulate


def test_a_server_of_known_speed_gives_its_figures():
    record = record_of(simulate(32, 8, ttft=0.1, tpot=0.02, tokens=51))
    assert (record.completed, record.failed, record.peak_in_flight) == (32, 0, 8)
    assert (record.total_input_tokens, record.total_output_tokens) == (3200, 32 * 51)
    assert record.duration == approx(4.4)
    assert record.request_throughput == approx(8 / 1.1)
    assert [record.output_throughput, record.steady_output_throughput] == approx([8 * 51 / 1.1] * 2)
    assert record.total_throughput == approx(8 * 151 / 1.1)
    assert (record.mean_ttft_ms, record.p99_tpot_ms, record.max_itl_ms) == approx((100, 20, 20))
    assert (record.median_e2e_latency_ms, record.concurrency) == approx((1100, 8))
    assert (record.per_user_throughput, record.per_user_decode_throughput) == approx((51 / 1.1, 50))
    assert record.max_concurrent_requests == 16  # two waves touch one second, as in bench_serving


@pytest.mark.parametrize("counted", [True, False])
def test_the_peak_counts_tokens_not_chunks(counted):
    record = record_of([outcome(0, 0, tpot=0.025, tokens=200, chunk=4, counted=counted)])
    assert (record.max_output_tokens_per_s, record.output_throughput) == approx((40, 40))
    assert record.median_itl_ms == approx(25)


def test_more_chunks_than_tokens_still_give_a_gap_for_each_token():
    record = record_of([outcome(0, 0, tokens=30, counted=False, output_tokens=10)])
    assert record.total_output_tokens == 10
    assert (record.mean_itl_ms, record.max_itl_ms) == approx((60, 60))


def test_a_failed_request_adds_to_the_duration_and_nothing_else():
    record = record_of([outcome(0, 0), outcome(1, 0, ttft=3, error="x")])
    assert (record.completed, record.failed, record.failures) == (1, 1, {"x": 1})
    assert (record.total_output_tokens, record.total_input_tokens) == (51, 100)
    assert (record.duration, record.p99_ttft_ms) == approx((4, 100))


def test_a_run_without_a_success_has_no_latency():
    record = record_of([outcome(0, 0, error="x")], {"ttft": 500})
    assert (record.completed, record.output_throughput, record.goodput_share) == (0, 0, 0)
    assert record.mean_ttft_ms is record.per_user_throughput is None


def test_a_reply_that_comes_in_one_piece_gives_no_decoding_speed():
    slow = outcome(0, 0, ttft=10, tokens=90, chunk=90)
    record = record_of([slow])
    assert record.per_user_throughput == approx(9)
    assert record.mean_tpot_ms is record.per_user_decode_throughput is None


def test_one_burst_does_not_rule_the_speed_for_each_user():
    record = record_of([*simulate(9, tpot=1 / 9), outcome(9, 0, tokens=2, tpot=1e-4)])
    assert record.per_user_decode_throughput == approx(9, rel=0.01)


def test_the_steady_rate_leaves_out_a_long_drain():
    run = simulate(33, 8, each=lambda number: {"tokens": 501 if number == 32 else 51})
    record = record_of(run)
    assert record.steady_output_throughput == approx(8 * 51 / 1.1, rel=0.01)
    assert record.output_throughput < 0.5 * record.steady_output_throughput


def test_the_steady_rate_of_one_wave_is_that_of_the_full_batch():
    record = record_of(simulate(8, each=lambda number: {"ttft": 0.05 * (number + 1)}))
    assert record.steady_output_throughput == approx(8 * 50)


def test_there_is_no_steady_rate_if_the_ramp_meets_the_drain():
    assert record_of(simulate(8, slots=1)).steady_output_throughput is None


def test_goodput_counts_requests_within_every_limit():
    run = [
        outcome(0, 0),
        outcome(1, 0, ttft=0.6),
        outcome(2, 0, tpot=0.06),
        outcome(3, 0, error="x"),
    ]
    record = record_of(run, {"ttft": 500, "tpot": 50})
    assert record.goodput_share == 0.25
    assert (record.request_goodput, record.output_goodput) == approx((1 / 3.1, 51 / 3.1))


def test_without_usage_the_text_is_counted_and_never_the_length_asked_for():
    run = [outcome(0, 0, tokens=5, output_tokens=None, max_tokens=99, text="a b c d e f g")]
    by_text = measure(Timeline(run, lambda text: len(text.split())), {}, True)
    assert (by_text["total_output_tokens"], by_text["token_count_source"]) == (7, "tokenizer")
    assert (record_of(run).total_output_tokens, record_of(run).token_count_source) == (5, "chunks")


def test_details_follow_the_workload_and_give_failures_no_output():
    run = [outcome(1, 0, tokens=4, chunk=2, text="hi"), outcome(0, 1, error="x")]
    details = request_details(Timeline(run))
    assert (details["output_lens"], details["errors"]) == ([0, 4], ["x", ""])
    assert details["itls"] == [[], approx([0.02, 0.02])]


@pytest.mark.parametrize("seed", range(20))
def test_random_runs_agree_with_plain_counting(seed):
    rng = random.Random(seed)

    def each(number):
        return {
            "ttft": rng.uniform(0.01, 1),
            "tpot": rng.uniform(0.001, 0.05),
            "tokens": rng.randint(1, 80),
            "chunk": rng.randint(1, 5),
            "counted": rng.random() < 0.5,
            "error": "x" if number and rng.random() < 0.1 else None,
        }

    run = simulate(rng.randint(1, 40), rng.randint(1, 9), gap=rng.choice([0, 0.2]), each=each)
    good, record = [each for each in run if not each.error], record_of(run)
    assert sum(record.output_timeline) == approx(sum(e.output_tokens for e in good), abs=0.5)
    assert record.mean_ttft_ms == approx(1000 * np.mean([e.arrivals[0] - e.sent for e in good]))
    assert record.per_user_throughput * record.concurrency == approx(record.output_throughput)
    overlaps = [sum(other.sent <= e.sent < other.ended for other in run) for e in run]
    assert record.peak_in_flight == max(overlaps)


def test_a_request_that_ends_as_another_starts_does_not_overlap_it():
    assert most_at_once(np.array([0.0, 1.0]), np.array([1.0, 2.0])) == 1
