"""No false alarm on real servers."""

import pytest

from tests.api.served import Served
from tests.lab.peer import transformers_serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def shown(result):
    names = "verdict", "standard", "compared", "compared_tokens", "identical", "suspects"
    names += "timeouts", "errors", "peak_batch", "batch_source", "noise", "seconds", "reasons"
    return {name: result[name] for name in names}


def test_our_server_is_clean_in_twenty_runs(verify, tiny_model, capsys):
    flags = "--max-concurrency", 16, "--conversations", 2, "--tokens", 2000
    with Served(tiny_model("qwen3_moe"), "--device", "cpu") as served:
        results = [verify(served, *flags, "--seed", seed) for seed in range(20)]
    with capsys.disabled():
        print(*map(shown, results), sep="\n")
    for result in results:
        assert (result["verdict"], result["standard"]) == ("clean", "exact")
        assert (result["peak_batch"], result["batch_source"]) == (16, "metrics")
        assert result["identical"] == result["compared"]


def test_granite_is_clean_as_an_agent_and_another_cache_format_only_rounds(
    verify, granite, tmp_path, capsys
):
    """An FP8 cache gives a real model's noise, with the long tail of changed experts."""
    saved, flags = tmp_path / "bf16.json", ["--max-total-tokens", 16384]
    with Served(granite, *flags) as served:
        result = verify(served, "--buckets", 3, "--duration", "1h", "--save-reference", saved)
    with capsys.disabled():
        print(shown(result))
    assert (result["verdict"], result["standard"], result["form"]) == ("clean", "exact", "tools")
    assert all(level["agent_turns"] and level["long_contexts"] for level in result["levels"])

    with Served(granite, *flags, "--kv-cache-dtype", "fp8_e4m3") as served:
        flags = ["--buckets", 4, "--duration", "1h", "--keep-cache", "--against", saved]
        result = verify(served, *flags)
    against = result["against"]
    with capsys.disabled():
        print(shown(result), against, result["findings"])
    assert (result["corrupted"], against["standard"]) == (0, "margins")
    assert against["noise"] > 0 and against["compared"] > against["identical"]


def test_transformers_serve_raises_no_alarm_in_three_runs(verify, smollm, capsys):
    flags = "--max-concurrency", 8, "--duration", 360
    with transformers_serving("bfloat16") as url:  # its rounding varies with the batch
        results = [verify(url, *flags, "--seed", seed, base=[]) for seed in range(3)]
    with capsys.disabled():
        print(*(shown(each) | {"warnings": each["warnings"]} for each in results), sep="\n")
    assert {(each["standard"], each["corrupted"]) for each in results} == {("content", 0)}
    assert all(each["compared"] for each in results)
    assert any(
        "unjudged" in each["codes"] or each["identical"] < each["compared"] for each in results
    )
