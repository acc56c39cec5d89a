"""Our server with random weights and no tokenizer, at every batch up to 96.

On a GPU the three large families have their real width, and as many layers as fit. The CPU takes
the same path with tiny ones.
"""

import json
import os
import shutil
from bisect import bisect_left
from pathlib import Path

import pytest

from benchmarks.harness.servers import serving
from benchmarks.harness.shapes import DEEPSEEK, GLM, HYBRID, random_shape, write_config
from redline.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.timeout(4500)]

FAMILIES = {"qwen3_5_moe": HYBRID, "glm_moe_dsa": GLM, "deepseek_v4": DEEPSEEK}
BATCH, BUCKETS = 96, [1, 2, 4, 8, 16, 32, 64, 128]  # the last serves 65 to 96
LONG = 3000  # tokens: past where either indexer starts to choose
SERVE = ["--max-running-requests", str(BATCH), "--context-length", "4096", "--log-level", "warning"]
CACHE_TOKENS = 150_000  # beside the requests' state


def fit_layers(folder, model, card, capsys):
    """Writes the config with the most layers that leave room for the batch."""

    def too_many(layers):
        write_config(folder, "nvfp4", model, layers)
        main(["plan", str(folder), "--gpu", card, "--load-format", "dummy", *SERVE, "--json"])
        plan = json.loads(capsys.readouterr().out)
        if not plan["fits"] or plan["max_running_requests"] < BATCH:
            return True
        state = BATCH * plan["state_bytes_per_request"] / plan["cache_bytes_per_token"]
        return plan["max_total_tokens"] < state + CACHE_TOKENS

    counts = range(4, len(random_shape("nvfp4", model).layers) + 1)
    fitting = counts[: bisect_left(counts, True, key=too_many)]
    assert fitting, f"not even four layers of {model} fit"
    write_config(folder, "nvfp4", model, fitting[-1])
    return fitting[-1]


@pytest.mark.parametrize("model", FAMILIES.values())
def test_most_of_a_card_is_filled_with_layers(model, tmp_path, capsys):
    fit_layers(tmp_path, model, "h100", capsys)
    main(["plan", str(tmp_path), "--gpu", "h100", "--load-format", "dummy", *SERVE, "--json"])
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"] and plan["weight_bytes_per_gpu"] > 55e9


@pytest.mark.parametrize("family", FAMILIES)
def test_every_bucket_to_96_is_clean(family, device, verify, tiny_model, tmp_path, capsys):
    (folder := tmp_path / "model").mkdir()
    out = Path(os.environ.get("REDLINE_VERIFY_RESULTS", tmp_path))
    flags = ["--conversations", 2, "--long-context", LONG, "--request-timeout", 300]
    flags += ["--duration", "1h", "-o", out / f"verify-{family}.json", "--findings", out]
    if device == "cuda":
        layers = fit_layers(folder, FAMILIES[family], "local", capsys)
    else:
        layers = "a few tiny"
        shutil.copy(tiny_model(family) / "config.json", folder)
        flags += ["--buckets", ",".join(map(str, BUCKETS))]  # a CPU has no graphs to name
    with serving("redline.launch_server", folder, [*SERVE, "--device", device]) as client:
        result = verify(client.base_url, *flags, base=[])
    names = "verdict", "compared", "compared_tokens", "peak_batch", "eager_steps", "seconds"
    with capsys.disabled():
        print(f"\n{family}, {layers} layers:", {name: result[name] for name in names})

    assert (result["verdict"], result["reasons"], result["findings"]) == ("clean", [], [])
    assert (result["standard"], result["form"], result["batch_source"]) == (
        "exact",
        "ids",
        "metrics",
    )
    assert result["buckets"] == [{"size": size, "state": "clean"} for size in BUCKETS]
    assert (result["peak_batch"], result["timeouts"], result["errors"]) == (BATCH, 0, 0)
    for level in result["levels"]:
        assert level["batch"] == level["target"] and level["agent_turns"] and level["long_contexts"]
    assert (result["eager_steps"] == 0) == (device == "cuda")
