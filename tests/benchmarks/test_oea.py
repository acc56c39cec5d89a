"""This benchmark drives a model without the engine, so a change to its layers can break it."""

import json
import sys

import pytest

from benchmarks import oea


@pytest.fixture
def result(tiny_model, monkeypatch, capsys):
    def result(benchmark, *flags):
        words = "--model", tiny_model("qwen3_moe"), "--json", *flags
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, words)])
        benchmark.main()
        return json.loads(capsys.readouterr().out)

    return result


def test_a_baseline_touches_fewer_experts_and_changes_the_answers(result):
    ordinary, narrowed = result(oea, "--baselines", 1, "--steps", 3)["rows"]
    assert (ordinary["mean_kl"], ordinary["top1_agreement"]) == (0, 1)
    assert narrowed["mean_kl"] > 0
    assert narrowed["distinct_experts"] < ordinary["distinct_experts"]
